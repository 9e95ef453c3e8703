//! The program as a shell, a terminal and kubectl see it.

use std::process::Command;

use crate::support::{PROGRAM, project, run};

#[test]
fn bash_completes_commands_and_flags() {
    let complete = r#"COMP_WORDS=(karpenter-capi $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p karpenter-capi | sed 's/.*-F \([^ ]*\).*/\1/') karpenter-capi "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    let script = run(&["completions", "bash"], "").stdout + complete;
    let file = format!("{}/complete.bash", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, script).unwrap();
    for (typed, expected) in [("expl", "explain\n"), ("run --dry", "--dry-run\n")] {
        assert_eq!(
            Command::new("bash").args([&file, typed]).output().unwrap().stdout,
            expected.as_bytes()
        );
    }
}

#[cfg(feature = "demo")]
#[test]
fn it_is_a_kubectl_plugin() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(PROGRAM, folder.path().join("kubectl-karpenter")).unwrap();
    let mut kubectl = Command::new(karpenter_capi::demo::install::program("kubectl").unwrap());
    let output = kubectl
        .env_clear()
        .env("PATH", folder.path())
        .args(["karpenter", "explain", "--help"])
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("Usage: kubectl karpenter explain"),
        "{output:?}"
    );
}

#[test]
fn only_a_terminal_that_wants_colour_gets_it() {
    let files = ["nodepool", "workload"].map(|name| project(&format!("examples/{name}.yaml")));
    // `script` runs a command on a terminal of its own.
    let is_coloured = |variables: &[(&str, &str)]| {
        let mut script = Command::new("script");
        script
            .env_clear()
            .env("TERM", "xterm")
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(variables.iter().copied());
        script.envs([("P", PROGRAM), ("A", &files[0]), ("B", &files[1])]);
        let output =
            script.args(["-qec", r#""$P" plan -f "$A" "$B""#, "/dev/null"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout.contains(&0x1b)
    };
    if cfg!(target_os = "linux") {
        assert_eq!([is_coloured(&[]), is_coloured(&[("NO_COLOR", "1")])], [true, false]);
    }
    let piped = run(&["plan", "-f", &files[0], &files[1]], "").stdout;
    assert!(piped.contains("NODEPOOL") && !piped.contains('\x1b'));
}
