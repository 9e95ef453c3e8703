//! Running the program, and finding files.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_karpenter-capi");

pub fn project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

pub fn files_in(folder: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files_in(path, extension));
        } else if path.extension().is_some_and(|it| it == extension) {
            found.push(path);
        }
    }
    found.sort();
    found
}

/// Reads an environment variable that an ignored test cannot run without.
pub fn required_variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("this test needs {name}; see docs/testing.md"))
}

/// Returns the folder of upstream CRDs, templates and samples, which are not in this repository.
pub fn reference_data() -> String {
    let folder = required_variable("KARPENTER_CAPI_REFERENCE");
    assert!(
        Path::new(&folder).join("upstream").is_dir(),
        "KARPENTER_CAPI_REFERENCE is {folder}, which has no folder `upstream`; see docs/testing.md"
    );
    folder
}

/// A count that an environment variable can raise for a longer run.
pub fn scale(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_exits(&self, code: i32, parts: &[&str]) {
        assert!(
            self.code == code && parts.iter().all(|part| self.stderr.contains(part)),
            "expected {parts:?} in {self:?}"
        );
    }
}

/// Runs the program with no environment, so that it reads no ambient kubeconfig.
pub fn run(arguments: &[&str], input: impl AsRef<[u8]>) -> Outcome {
    let mut command = Command::new(PROGRAM);
    command.args(arguments).env_clear().env("KUBECONFIG", "/nonexistent");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // The program may refuse its arguments without reading.
    _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Applies `patch` to `object` as a JSON merge patch.
pub fn merged(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}
