//! `karpenter-capi status`.

use std::{
    io::{self, IsTerminal, Write},
    ops::ControlFlow,
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result};
use clap::Args;
use karpenter_capi_core::capi::terms::Trust;
use karpenter_capi_engine::Settings;
use serde::Serialize;

use super::{
    connection::ConnectionFlags,
    exit_code,
    fleet::FleetFlags,
    output::{Format, print, print_json},
};
use crate::{
    explain::{Asking, status::Status},
    report::status::{render, render_fleet},
    runtime::{self, RateLimit, follow},
};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi status
  karpenter-capi status --watch
  karpenter-capi status --fleet -o json")]
pub struct Arguments {
    /// Keep running, and show the status again whenever it changes. With -o json, each status is
    /// one line.
    #[arg(short, long)]
    watch: bool,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    fleet: FleetFlags,
}

const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

fn write_page(page: &str, clears_screen: bool) -> io::Result<()> {
    if clears_screen {
        io::stdout().write_all(CLEAR_SCREEN)?;
    }
    writeln!(anstream::stdout(), "{page}")
}

impl Arguments {
    /// Returns a function that prints a status. Without `--watch` it returns `Break` after the
    /// first status, and otherwise once the output is closed.
    fn printer<T: Serialize + PartialEq>(
        &self,
        to_text: impl Fn(&T) -> String,
    ) -> impl FnMut(T) -> ControlFlow<Result<T>> {
        let redraws = self.output == Format::Text && io::stdout().is_terminal();
        let mut last = None;
        move |status| {
            if !self.watch {
                let printed = match self.output {
                    Format::Text => print(|out| out.write_all(to_text(&status).as_bytes())),
                    Format::Json => print_json(&status),
                };
                return ControlFlow::Break(printed.map(|()| status));
            }
            // A terminal is redrawn even if nothing has changed, so that the ages stay current.
            if redraws || last.as_ref() != Some(&status) {
                let page = match self.output {
                    Format::Text => to_text(&status),
                    Format::Json => serde_json::json!(status).to_string(),
                };
                if write_page(&page, redraws).is_err() {
                    return ControlFlow::Break(Ok(status));
                }
            }
            last = Some(status);
            ControlFlow::Continue(())
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let fleet = arguments.fleet.options(&arguments.connection)?;
    let endpoints = arguments.connection.endpoints();
    let settings = Settings::new(Default::default());
    let policy = settings.policy.clone();
    let read: follow::Reader<_> = Arc::new(move |index, not_ready| {
        let status = Asking { index, policy: &policy, now: jiff::Timestamp::now() }.status();
        Status { problem: not_ready.map(|not_ready| not_ready.message), ..status }
    });
    let unreadable = |problem| Status { problem: Some(problem), ..Status::default() };
    let has_problem = runtime::block_on(async {
        if let Some(options) = fleet {
            let settings = Settings { trust: Trust::Tenant, ..settings };
            let printer = arguments.printer(render_fleet);
            let management = endpoints.management().await?;
            let statuses =
                follow::fleet(management, settings, options, read, unreadable, printer).await??;
            Ok(statuses.values().any(|status| status.problem.is_some()))
        } else {
            let printer = arguments.printer(|status| render(status, jiff::Timestamp::now()));
            let connection = endpoints.connect(RateLimit::default()).await?;
            let status = follow::cluster(connection, settings, read, printer).await??;
            Ok(status.problem.is_some())
        }
    });
    Ok(exit_code(has_problem.context("cannot read the live cluster")?))
}
