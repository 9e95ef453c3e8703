//! `karpenter-capi status`.

use std::{
    io::{IsTerminal, Write},
    ops::ControlFlow,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::Args;
use karpenter_capi_core::capi::terms::Trust;
use karpenter_capi_engine::Settings;
use serde::Serialize;

use super::{Format, connection::ConnectionFlags, fleet::FleetFlags, print, print_json};
use crate::{
    report::status::{render, render_fleet},
    runtime::{self, Rate, follow},
};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi status
  karpenter-capi status --watch
  karpenter-capi status --fleet -o json")]
pub struct Arguments {
    /// Show it again whenever it changes. As JSON, each state is one line.
    #[arg(short, long)]
    watch: bool,
    /// The form of the output.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    fleet: FleetFlags,
}

impl Arguments {
    /// Shows each state that differs from the last. Breaks off once nobody wants more.
    fn screen<T: Serialize + PartialEq>(
        &self,
        text: impl Fn(&T) -> String,
    ) -> impl FnMut(T) -> ControlFlow<Result<T>> {
        let (mut last, is_redrawn) =
            (None, self.output == Format::Text && std::io::stdout().is_terminal());
        move |state| {
            if !self.watch {
                let shown = match self.output {
                    Format::Text => print(|out| out.write_all(text(&state).as_bytes())),
                    Format::Json => print_json(&state),
                };
                return ControlFlow::Break(shown.map(|()| state));
            }
            // On a terminal the ages move on too.
            if is_redrawn || last.as_ref() != Some(&state) {
                let page = match self.output {
                    Format::Text => text(&state),
                    Format::Json => serde_json::json!(state).to_string(),
                };
                let clear =
                    std::io::stdout().write_all(if is_redrawn { b"\x1b[H\x1b[2J" } else { b"" });
                if clear.and_then(|()| writeln!(anstream::stdout(), "{page}")).is_err() {
                    return ControlFlow::Break(Ok(state));
                }
            }
            last = Some(state);
            ControlFlow::Continue(())
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (fleet, endpoints) =
        (arguments.fleet.options(&arguments.connection)?, arguments.connection.endpoints());
    let settings = Settings::new(Default::default());
    let has_problem = runtime::block_on(async {
        match fleet {
            Some(options) => {
                let (settings, screen) =
                    (Settings { trust: Trust::Tenant, ..settings }, arguments.screen(render_fleet));
                let all = follow::fleet(endpoints.management().await?, settings, options, screen)
                    .await??;
                Ok(all.values().any(|status| status.problem.is_some()))
            }
            None => {
                let screen = arguments.screen(|status| render(status, jiff::Timestamp::now()));
                Ok(follow::cluster(endpoints.connect(Rate::default()).await?, settings, screen)
                    .await??
                    .problem
                    .is_some())
            }
        }
    });
    Ok(ExitCode::from(u8::from(has_problem.context("cannot read the live cluster")?)))
}
