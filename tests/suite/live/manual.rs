//! The manual's commands, run as written.

use std::{fs::File, process::Stdio};

use super::{
    installing::{pod::Container, shell::Shell},
    rig::{Rig, until},
};
use crate::support::{project, read};

/// A page's fenced blocks in one language.
pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// `before` sets the shell up for the command, which is stopped once it has decided.
async fn watch_dry_run(shell: &Shell, before: &str, command: &str) {
    let mut command = shell.command(&format!("{before}exec {command}"));
    command.env("HEALTH_PROBE_PORT", "0").env("METRICS_PORT", "0").stderr(Stdio::inherit());
    let mut child =
        command.stdout(File::create(shell.file("dry-run.log")).unwrap()).spawn().unwrap();
    until("the dry run to decide", async || {
        assert_eq!(child.try_wait().unwrap(), None);
        read(shell.file("dry-run.log")).contains("would launch").then_some(())
    })
    .await;
    child.kill().await.unwrap();
}

/// The cluster starts and ends without our CRDs. The shell's kubeconfig is the management
/// cluster's.
pub async fn getting_started_works(rig: &Rig, shell: &Shell) {
    let page = read(project("docs/getting-started.md")).replace("my-cluster", "demo");
    let mut variables = String::new();
    let mut container = None;
    for block in blocks(&page, "sh") {
        if block.contains("--dry-run") {
            watch_dry_run(shell, &variables, block).await;
            continue;
        }
        println!("{block}{}", shell.run(&format!("{variables}{block}")).await);
        // Each block has a shell of its own.
        let is_setting =
            |line: &&str| line.starts_with("export ") || line.starts_with("namespace=");
        variables.extend(block.lines().filter(is_setting).map(|line| format!("{line}\n")));
        if block.contains("helm install") {
            assert!(
                rig.names("Machine").await.is_empty(),
                "a node was launched before the controller was installed"
            );
            container = Some(Container::start(rig.planes.last().unwrap()).await);
        }
    }
    assert!(container.is_some() && !rig.cloud().started.is_empty());
    assert_eq!((rig.names("Machine").await.len(), rig.cloud().running()), (0, 0));
}
