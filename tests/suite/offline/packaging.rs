//! What can be checked of the crate, the image and the release without building them.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::{files_in, project, read};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}\n{stdout}\n{stderr}");
    stdout
}

const PACKAGES: [&str; 5] =
    ["", "crates/core", "crates/planner", "crates/engine", "crates/simulator"];

/// One package's sources and all that they embed, as paths from its folder.
fn needed_to_build(package: &str) -> BTreeSet<PathBuf> {
    let root = Path::new(&project(package)).canonicalize().unwrap();
    let mut needed = BTreeSet::from([root.join("Cargo.toml")]);
    for file in files_in(root.join("src"), "rs") {
        let source = read(&file);
        assert!(
            !source.contains("CARGO_MANIFEST_DIR"),
            "{} would not work outside the checkout",
            file.display()
        );
        for rest in
            ["include_str!(", "include_bytes!("].iter().flat_map(|call| source.split(call).skip(1))
        {
            let path = rest.trim_start().strip_prefix('"').and_then(|rest| rest.split('"').next());
            needed.insert(file.with_file_name(path.expect("only a literal path can be checked")));
        }
        needed.insert(file);
    }
    // A file may be a link, which Cargo packs under the link's own name.
    let plain = |file: &PathBuf| {
        file.parent().unwrap().canonicalize().unwrap().join(file.file_name().unwrap())
    };
    needed.iter().map(|file| plain(file).strip_prefix(&root).unwrap().into()).collect()
}

#[test]
fn each_package_holds_all_that_it_embeds() {
    assert!(needed_to_build("").contains(Path::new("examples/cluster.yaml")));
    for package in PACKAGES {
        let mut cargo = Command::new(env!("CARGO"));
        let name = format!("karpenter-capi{}", package.replace("crates/", "-"));
        cargo.args(["package", "--list", "--allow-dirty", "--offline", "--package", &name]);
        let packed: BTreeSet<_> =
            output_of(cargo.current_dir(project(""))).lines().map(PathBuf::from).collect();
        assert_eq!(needed_to_build(package).difference(&packed).next(), None);
    }
}

#[test]
fn the_image_is_built_from_all_that_the_program_embeds() {
    let rules = read(project(".dockerignore"));
    let allowed: Vec<_> = rules.lines().filter_map(|line| line.strip_prefix('!')).collect();
    let mut needed = ["Cargo.lock", "benches", "LICENSE"].map(PathBuf::from).to_vec();
    for package in PACKAGES {
        needed.extend(needed_to_build(package).iter().map(|file| Path::new(package).join(file)));
    }
    assert_eq!(
        needed.into_iter().find(|file| !allowed.iter().any(|path| file.starts_with(path))),
        None
    );

    let dockerfile = read(project("Dockerfile"));
    assert!(dockerfile.contains(&format!("FROM rust:{}-alpine", env!("CARGO_PKG_RUST_VERSION"))));
    let user =
        dockerfile.lines().find_map(|line| line.strip_prefix("USER ")?.split(':').next()).unwrap();
    assert!(
        read(project("config/chart/templates/deployment.yaml"))
            .contains(&format!("runAsUser: {user}\n"))
    );
}

#[test]
fn the_charts_have_the_crates_version() {
    assert!(
        read(project("config/chart/Chart.yaml"))
            .contains(&format!("version: {VERSION}\nappVersion: {VERSION}\n"))
    );
    assert!(
        read(project("config/pools-chart/Chart.yaml")).contains(&format!("version: {VERSION}\n"))
    );
}

#[cfg(feature = "demo")]
mod release {
    use karpenter_capi::demo::install::program;

    use super::*;

    #[test]
    fn workflows_and_scripts_pass_their_linters() {
        let shellcheck = program("shellcheck").unwrap();
        output_of(
            Command::new(&shellcheck)
                .args([".ci/run", ".ci/python", ".github/package-chart"])
                .current_dir(project("")),
        );
        let mut actionlint = Command::new(program("actionlint").unwrap());
        actionlint
            .arg("-shellcheck")
            .arg(shellcheck)
            .args(files_in(project(".github/workflows"), "yaml"));
        output_of(actionlint.current_dir(project("")));
    }

    #[test]
    fn the_released_chart_names_the_released_image_and_holds_the_crds() {
        let helm = program("helm").unwrap();
        let folder = tempfile::tempdir().unwrap();
        let in_folder = |program: &Path| {
            let mut command = Command::new(program);
            command
                .env_clear()
                .env("PATH", format!("{}:/usr/bin:/bin", helm.parent().unwrap().display()));
            command.env("HOME", folder.path()).current_dir(folder.path());
            command
        };
        let package = |tag: &str, registry: &str| {
            let mut command = in_folder(Path::new(&project(".github/package-chart")));
            command.args([tag, "."]).env("REGISTRY", registry);
            command
        };
        let tag = format!("v{VERSION}");
        for (tag, registry, complaint) in
            [("v0.0.0", "example.com/a", "Cargo.toml"), (&tag, "", "REGISTRY")]
        {
            let refused = package(tag, registry).output().unwrap();
            assert!(
                !refused.status.success()
                    && String::from_utf8_lossy(&refused.stderr).contains(complaint)
            );
        }
        output_of(&mut package(&tag, "example.com/a"));
        let chart = format!("karpenter-capi-{VERSION}.tgz");
        let rendered = output_of(in_folder(&helm).args(["template", &chart, "--set=cluster=a/b"]));
        assert!(rendered.contains(&format!("\"example.com/a/karpenter-capi:{VERSION}\"")));
        assert!(rendered.contains("name: nodeclaims.karpenter.sh"));
    }
}
