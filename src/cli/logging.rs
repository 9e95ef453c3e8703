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
    /// Log only messages of this level or a more severe one.
    #[arg(long, env, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: LogLevel,
    /// Where to write the log, which has one JSON object on each line. Name stdout, stderr or
    /// files, separated by commas.
    #[arg(long, env, value_name = "PATHS", default_value = "stdout", value_delimiter = ',')]
    log_output_paths: Vec<String>,
}

fn open(path: &str) -> anyhow::Result<BoxMakeWriter> {
    match path {
        "stdout" | "" => Ok(BoxMakeWriter::new(io::stdout)),
        "stderr" => Ok(BoxMakeWriter::new(io::stderr)),
        _ => {
            let file = OpenOptions::new()
                .create(true)
                .append(true)
                .open(path)
                .with_context(|| format!("cannot open --log-output-paths {path}"))?;
            Ok(BoxMakeWriter::new(Arc::new(file)))
        }
    }
}

impl LogFlags {
    pub fn start(&self) -> anyhow::Result<()> {
        let mut writers = BoxMakeWriter::new(io::sink);
        for path in &self.log_output_paths {
            writers = BoxMakeWriter::new(writers.and(open(path)?));
        }
        let level = match self.log_level {
            LogLevel::Debug => Level::DEBUG,
            LogLevel::Info => Level::INFO,
            LogLevel::Warn => Level::WARN,
            LogLevel::Error => Level::ERROR,
        };
        // Only our own lines are logged, because kube logs responses, which can quote secrets.
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
        let lines = layer()
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .with_target(false)
            .with_writer(writers);
        Ok(tracing_subscriber::registry().with(lines).with(ours).try_init()?)
    }
}
