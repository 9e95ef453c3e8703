//! A user's terminal: the real tools, the project's folders, and nothing of the ambient
//! environment.

use std::{os::unix::fs::symlink, path::PathBuf, process::Stdio};

use karpenter_capi::demo::install;
use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Outcome, PROGRAM, merged, project};

pub const IMAGE: &str = "example.com/karpenter-capi";

pub struct Shell {
    home: TempDir,
}

impl Shell {
    pub fn with(tools: &[&str]) -> Self {
        let shell = Self { home: tempfile::tempdir().unwrap() };
        std::fs::create_dir(shell.file("bin")).unwrap();
        symlink(PROGRAM, shell.file("bin/karpenter-capi")).unwrap();
        for tool in tools {
            symlink(install::program(tool).unwrap(), shell.file("bin").join(tool)).unwrap();
        }
        for folder in ["config", "crds", "examples"] {
            symlink(project(folder), shell.file(folder)).unwrap();
        }
        shell
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl ToString) {
        std::fs::write(self.file(name), content.to_string()).unwrap();
    }

    pub fn command(&self, script: &str) -> tokio::process::Command {
        let mut command = tokio::process::Command::new("/bin/sh");
        command
            .args(["-euc", script])
            .current_dir(self.file(""))
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command.env_clear().env("HOME", self.file("")).env("KUBECONFIG", self.file("kubeconfig"));
        command.env("PATH", format!("{}:/usr/bin:/bin", self.file("bin").display()));
        command
    }

    pub async fn attempt(&self, script: &str) -> Outcome {
        let output = self.command(script).output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    pub async fn run(&self, script: &str) -> String {
        let Outcome { code, stdout, stderr } = self.attempt(script).await;
        assert_eq!(code, 0, "{script}\n{stdout}\n{stderr}");
        stdout
    }

    /// Writes `values.json`, which names an image unless `values` say otherwise.
    pub fn set_values(&self, values: Value) {
        self.write("values.json", merged(json!({"image": {"repository": IMAGE}}), values));
    }

    pub async fn template(&self, release: &str, namespace: &str, values: Value) -> Vec<Value> {
        self.set_values(values);
        documents(
            &self
                .run(&format!("helm template {release} config/chart -n {namespace} -f values.json"))
                .await,
        )
        .unwrap()
    }

    /// Builds a user's kustomization of an overlay, with `more` laid over it.
    pub async fn kustomize(&self, overlay: &str, more: Value) -> Vec<Value> {
        let image = json!({
            "name": "KARPENTER_CAPI_IMAGE",
            "newName": IMAGE,
            "newTag": env!("CARGO_PKG_VERSION"),
        });
        let usual =
            json!({"resources": [format!("config/kustomize/{overlay}")], "images": [image]});
        self.write("kustomization.yaml", merged(usual, more));
        documents(&self.run("kustomize build .").await).unwrap()
    }
}

/// The part of a kustomization that names the Cluster, with further components.
pub fn for_cluster(cluster: &str, components: &[&str]) -> Value {
    let components = ["cluster"]
        .iter()
        .chain(components)
        .map(|name| format!("config/kustomize/components/{name}"));
    let literal = format!("CLUSTER_API_CLUSTER={cluster}");
    json!({
        "components": components.collect::<Vec<_>>(),
        "configMapGenerator": [
            {"name": "karpenter-capi", "behavior": "merge", "literals": [literal]},
        ],
    })
}
