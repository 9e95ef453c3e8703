//! Structured logs.

use std::{fs::OpenOptions, io, sync::Arc};

use anyhow::Context;
use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::{
        layer,
        writer::{BoxMakeWriter, MakeWriterExt},
    },
    prelude::*,
};

#[derive(Clone, Copy, ValueEnum)]
enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Args)]
#[command(next_help_heading = "Logging")]
pub struct LogFlags {
    /// The least level that is logged.
    #[arg(long, env, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: LogLevel,
    /// Where the JSON log lines go: stdout, stderr or files, separated by commas.
    #[arg(long, env, value_name = "PATHS", default_value = "stdout", value_delimiter = ',')]
    log_output_paths: Vec<String>,
}

impl LogFlags {
    pub fn start(&self) -> anyhow::Result<()> {
        let mut all = BoxMakeWriter::new(io::sink);
        for path in &self.log_output_paths {
            let one = match path.as_str() {
                "stdout" | "" => BoxMakeWriter::new(io::stdout),
                "stderr" => BoxMakeWriter::new(io::stderr),
                file => {
                    let opened = OpenOptions::new().create(true).append(true).open(file);
                    BoxMakeWriter::new(Arc::new(
                        opened.with_context(|| format!("cannot open --log-output-paths {file}"))?,
                    ))
                }
            };
            all = BoxMakeWriter::new(all.and(one));
        }
        let level = match self.log_level {
            LogLevel::Debug => Level::DEBUG,
            LogLevel::Info => Level::INFO,
            LogLevel::Warn => Level::WARN,
            LogLevel::Error => Level::ERROR,
        };
        // Only our own lines: the Kubernetes client logs servers' answers, which can quote secrets.
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
        let lines = layer()
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .with_target(false)
            .with_writer(all);
        Ok(tracing_subscriber::registry().with(lines).with(ours).try_init()?)
    }
}
