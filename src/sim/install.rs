//! Finding etcd and the Kubernetes servers, or installing them once from conda-forge.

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

const PACKAGES: [Package; 2] = [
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

/// Looks in `KUBEBUILDER_ASSETS`, then on `PATH`, then in the user's cache, which it fills if need be.
pub fn program(name: &str) -> Result<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    if let Some(found) =
        assets.into_iter().chain(env::split_paths(&path)).map(|folder| folder.join(name)).find(|it| it.is_file())
    {
        return Ok(found);
    }
    let advice =
        "put etcd, kube-apiserver, kube-controller-manager and kube-scheduler on PATH or in KUBEBUILDER_ASSETS";
    if (env::consts::OS, env::consts::ARCH) != ("linux", "x86_64") {
        bail!("{name} was not found, and can be installed only on Linux x86-64; {advice}");
    }
    let package = PACKAGES
        .iter()
        .find(|package| package.programs.contains(&name))
        .with_context(|| format!("no package holds {name}"))?;
    let folder = package.install().with_context(|| format!("cannot install {name}; check the network, or {advice}"))?;
    Ok(folder.join(name))
}

fn cache() -> Result<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let root = configured
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no home folder; set XDG_CACHE_HOME")?;
    let cache = root.join("karpenter-capi");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

impl Package {
    fn install(&self) -> Result<PathBuf> {
        let cache = cache()?;
        let (folder, scratch) = (cache.join(&self.sha256[..16]), cache.join("partial"));
        let lock = File::create(cache.join("lock"))?;
        lock.lock()?;
        if self.programs.iter().all(|program| folder.join(program).is_file()) {
            return Ok(folder);
        }
        // Whatever an interrupted install left.
        _ = (fs::remove_dir_all(&scratch), fs::remove_dir_all(&folder));
        let (archive, unpacked, kept) = (scratch.join(self.file), scratch.join("unpacked"), scratch.join("kept"));
        fs::create_dir_all(&kept)?;
        _ = writeln!(io::stderr(), "Installing {} from conda-forge into {}", self.programs.join(", "), cache.display());
        self.download(&archive)?;
        let digest: String = Sha256::digest(fs::read(&archive)?).iter().map(|byte| format!("{byte:02x}")).collect();
        ensure!(digest == self.sha256, "{} has SHA-256 {digest}, not {}", self.file, self.sha256);
        rattler_package_streaming::fs::extract(&archive, &unpacked)?;
        for program in self.programs {
            fs::rename(unpacked.join("bin").join(program), kept.join(program))?;
        }
        fs::rename(&kept, &folder)?;
        fs::remove_dir_all(&scratch)?;
        Ok(folder)
    }

    fn download(&self, target: &Path) -> Result<()> {
        let channel = Channel::from_name("conda-forge", &ChannelConfig::default_with_root_dir(env::temp_dir()));
        let url = channel.platform_url(Subdir::Linux64).join(self.file)?;
        #[allow(
            deprecated,
            reason = "the Kubernetes client uses ring, and a second provider would have to be chosen between"
        )]
        let provider = std::sync::Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config =
            ureq::Agent::config_builder().tls_config(tls.build()).timeout_connect(Some(Duration::from_secs(30)));
        let body = config
            .timeout_global(Some(Duration::from_secs(1800)))
            .build()
            .new_agent()
            .get(url.as_str())
            .call()?
            .into_body();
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
