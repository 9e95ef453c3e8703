//! Child processes that end with their owner.

use std::{
    ffi::OsStr,
    fs::{self, File},
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail};

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// It inherits no environment, so that no ambient kubeconfig, proxy or setting reaches it.
    pub fn start(program: &Path, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>, log: PathBuf) -> Result<Self> {
        let file = File::options().create(true).append(true).open(&log)?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        Ok(Self { child: command.spawn().with_context(|| format!("cannot start {}", program.display()))?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    pub fn check_running(&mut self) -> Result<()> {
        let Some(status) = self.exit_status() else { return Ok(()) };
        let log = self.log();
        let last: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(8)).collect();
        bail!("{} ended ({status}):\n{}", self.log.file_stem().unwrap_or_default().display(), last.join("\n"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Ports that were free a moment ago.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let (mut ports, mut held) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}
