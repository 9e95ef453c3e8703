//! Writing to standard output and standard error.

use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::report::printable;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ManifestFormat {
    Yaml,
    Json,
}

/// Writes a line such as `warning: ...` to standard error.
pub fn print_message(level: &str, message: &str) {
    // There is nowhere left to report a failure to write here.
    _ = writeln!(io::stderr(), "{level}: {}", printable(message));
}

pub fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        print_message("warning", warning);
    }
}

pub fn print_manifest(manifest: &impl Serialize, format: ManifestFormat) -> Result<()> {
    match format {
        ManifestFormat::Yaml => {
            let text = serde_saphyr::to_string(manifest)?;
            print_data(|out| out.write_all(text.as_bytes()))
        }
        ManifestFormat::Json => print_json(manifest),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_data(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

/// Prints text for people. Colours are removed unless the output is a terminal that wants them.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    print_to(anstream::stdout().lock(), write)
}

/// Prints bytes unchanged, for programs to read.
pub fn print_data(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    print_to(io::stdout().lock(), write)
}

/// It is not an error if the reader stops early, as `head` does.
fn print_to(out: impl Write, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(out);
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write the output"))
        }
        _ => Ok(()),
    }
}
