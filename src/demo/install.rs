//! Finding etcd, the Kubernetes servers and the tools that tests use, or installing them once from
//! conda-forge.

use std::{
    env,
    fs::{self, File},
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

struct Package {
    file: &'static str,
    sha256: &'static str,
    programs: &'static [&'static str],
}

const SERVERS: [Package; 2] = [
    Package {
        file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        programs: &["etcd"],
    },
    Package {
        file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        programs: &["kube-apiserver", "kube-controller-manager", "kube-scheduler"],
    },
];

/// Only tests ask for these tools.
const TOOLS: [Package; 7] = [
    Package {
        file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
        sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        programs: &["kubectl"],
    },
    Package {
        file: "kubernetes-helm-4.2.0-h519d9b9_0.conda",
        sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
        programs: &["helm"],
    },
    Package {
        file: "kustomize-5.8.1-ha8f183a_0.conda",
        sha256: "be2209a7226f840c39efa6a794706dbabcea5638fa4c31c658b513a95d3c8856",
        programs: &["kustomize"],
    },
    Package {
        file: "opentofu-1.11.5-ha770c72_0.conda",
        sha256: "e960bb0f76a530a78c50a36f9e4cbfc69c64dcf2162382a1d250afa7f8dca27b",
        programs: &["tofu"],
    },
    Package {
        file: "terraform-provider-helm-3.1.2-h520bb56_0.conda",
        sha256: "281e3fe187549cb775ac5f739e835f836f8d95a785de1a55eb3e6a0ee69a9a0f",
        programs: &["terraform-provider-helm_v3.1.2"],
    },
    Package {
        file: "actionlint-1.7.12-h8bc977c_0.conda",
        sha256: "1fff5ee0d83045ef90104ca83f52b4c44feb4ab2036fc7903fe9733f50721209",
        programs: &["actionlint"],
    },
    Package {
        file: "shellcheck-0.11.0-ha770c72_1.conda",
        sha256: "09335c4ce927c3c47ffbe4f13c18b21cc0bf7b661dba8f7caba699f9e9f26bf3",
        programs: &["shellcheck"],
    },
];

/// Looks in `KUBEBUILDER_ASSETS`, then on `PATH`, then in the user's cache, which it fills if need
/// be. A tool that can be installed is not taken from `PATH`, since another version of a linter
/// finds other faults.
pub fn program(name: &str) -> Result<PathBuf> {
    let can_install = (env::consts::OS, env::consts::ARCH) == ("linux", "x86_64");
    let has_program = |package: &&Package| package.programs.contains(&name);
    let server = SERVERS.iter().find(has_program);
    let tool = if can_install { TOOLS.iter().find(has_program) } else { None };
    let assets = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from);
    let path = if tool.is_none() { env::var_os("PATH") } else { None };
    let folders = assets.into_iter().chain(path.iter().flat_map(env::split_paths));
    if let Some(found) = folders.map(|folder| folder.join(name)).find(|file| file.is_file()) {
        return Ok(found);
    }
    let (package, advice) = match (server, tool) {
        (Some(server), _) => (
            server,
            "put etcd, kube-apiserver, kube-controller-manager and kube-scheduler on PATH or in \
             KUBEBUILDER_ASSETS",
        ),
        (_, Some(tool)) => (tool, "put it in KUBEBUILDER_ASSETS"),
        _ => bail!("{name} was not found; put it on PATH"),
    };
    ensure!(
        can_install,
        "{name} was not found, and can be installed only on Linux x86-64; {advice}"
    );
    let folder = package
        .install()
        .with_context(|| format!("cannot install {name}; check the network, or {advice}"))?;
    Ok(folder.join(name))
}

fn cache() -> Result<PathBuf> {
    let configured =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let root = configured
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no home folder; set XDG_CACHE_HOME")?;
    let cache = root.join("karpenter-capi");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

/// A conda package is a `.tar.bz2`, or a `.conda`: a zip file in which `pkg-NAME.tar.zst` holds the
/// programs.
fn unpack(package: &Path, folder: &Path) -> Result<()> {
    let file = File::open(package)?;
    if package.extension().is_some_and(|extension| extension == "bz2") {
        return Ok(tar::Archive::new(bzip2::read::MultiBzDecoder::new(file)).unpack(folder)?);
    }
    let mut zip = zip::ZipArchive::new(file)?;
    let name = format!("pkg-{}.tar.zst", package.file_stem().unwrap_or_default().display());
    let contents = zstd::Decoder::new(zip.by_name(&name)?)?;
    Ok(tar::Archive::new(contents).unpack(folder)?)
}

/// Programs are in `bin`, and plugins deeper down.
fn find(folder: &Path, name: &str) -> Option<PathBuf> {
    let near =
        [folder.join("bin").join(name), folder.join(name)].into_iter().find(|path| path.is_file());
    near.or_else(|| {
        fs::read_dir(folder).ok()?.flatten().find_map(|entry| find(&entry.path(), name))
    })
}

impl Package {
    fn install(&self) -> Result<PathBuf> {
        let cache = cache()?;
        let folder = cache.join(&self.sha256[..16]);
        let scratch = cache.join("partial");
        let lock = File::create(cache.join("lock"))?;
        lock.lock()?;
        if self.programs.iter().all(|program| folder.join(program).is_file()) {
            return Ok(folder);
        }
        // An interrupted install may have left either folder behind.
        _ = fs::remove_dir_all(&scratch);
        _ = fs::remove_dir_all(&folder);
        let archive = scratch.join(self.file);
        let unpacked = scratch.join("unpacked");
        let kept = scratch.join("kept");
        fs::create_dir_all(&kept)?;
        _ = writeln!(
            io::stderr(),
            "Installing {} from conda-forge into {}",
            self.programs.join(", "),
            cache.display()
        );
        self.download(&archive)?;
        let digest: String =
            Sha256::digest(fs::read(&archive)?).iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(digest == self.sha256, "{} has SHA-256 {digest}, not {}", self.file, self.sha256);
        unpack(&archive, &unpacked)?;
        for program in self.programs {
            let found = find(&unpacked, program)
                .with_context(|| format!("{} holds no {program}", self.file))?;
            fs::rename(found, kept.join(program))?;
        }
        fs::rename(&kept, &folder)?;
        fs::remove_dir_all(&scratch)?;
        Ok(folder)
    }

    fn download(&self, target: &Path) -> Result<()> {
        let channel = Channel::from_name(
            "conda-forge",
            &ChannelConfig::default_with_root_dir(env::temp_dir()),
        );
        let url = channel.platform_url(Subdir::Linux64).join(self.file)?;
        #[allow(
            deprecated,
            reason = "the Kubernetes client uses ring, and a second provider would have to be \
                      chosen between"
        )]
        let provider = std::sync::Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_global(Some(Duration::from_secs(1800)))
            .build()
            .new_agent();
        let body = agent.get(url.as_str()).call()?.into_body();
        let bar = if io::stderr().is_terminal() {
            ProgressBar::new(body.content_length().unwrap_or(0))
        } else {
            ProgressBar::hidden()
        };
        bar.set_style(ProgressStyle::with_template("  {bar:40} {bytes}/{total_bytes}")?);
        let bytes = io::copy(&mut bar.wrap_read(body.into_reader()), &mut File::create(target)?)?;
        bar.finish_and_clear();
        _ = writeln!(io::stderr(), "  downloaded {} MiB", bytes >> 20);
        Ok(())
    }
}
