//! `-f FILE|DIR|-`.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use karpenter_capi_core::state::manifest::{InputError, MAX_FILE_BYTES, Manifests, Selection};

fn unreadable(path: &Path) -> impl Fn(io::Error) -> InputError {
    move |error| InputError(format!("{}: cannot be read: {error}", path.display()))
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>, InputError> {
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        let file = File::open(path).map_err(unreadable(path))?;
        if file.metadata().is_ok_and(|metadata| metadata.len() > MAX_FILE_BYTES as u64) {
            return Err(InputError::too_large(&path.display().to_string()));
        }
        Box::new(file)
    };
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable(path))?;
    Ok(bytes)
}

/// The manifests under a folder, in name order. Hidden entries are skipped, and links are followed once.
fn list(
    folder: &Path,
    visited: &mut BTreeSet<PathBuf>,
    found: &mut Vec<PathBuf>,
) -> Result<(), InputError> {
    if !visited.insert(folder.canonicalize().map_err(unreadable(folder))?) {
        return Ok(());
    }
    let entries = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.path())).collect::<io::Result<BTreeSet<_>>>()
    });
    for path in entries.map_err(unreadable(folder))? {
        let is_manifest = path.extension().is_some_and(|it| {
            ["yaml", "yml", "json"].iter().any(|known| it.eq_ignore_ascii_case(known))
        });
        match path.file_name().map(|name| name.as_encoded_bytes()) {
            Some([b'.', ..]) => {}
            _ if path.is_dir() => list(&path, visited, found)?,
            _ => found.extend(is_manifest.then_some(path)),
        }
    }
    Ok(())
}

pub fn read(paths: &[PathBuf]) -> Result<Manifests, InputError> {
    read_into(Manifests::default(), paths)
}

pub fn read_into(mut manifests: Manifests, paths: &[PathBuf]) -> Result<Manifests, InputError> {
    for path in paths {
        if !path.is_dir() {
            let name =
                if path == "-" { "standard input".into() } else { path.display().to_string() };
            manifests.read(&name, &read_bytes(path)?, Selection::Named)?;
            continue;
        }
        let mut found = Vec::new();
        list(path, &mut BTreeSet::new(), &mut found)?;
        if found.is_empty() {
            return Err(InputError(format!(
                "{}: the folder holds no .yaml, .yml or .json file",
                path.display()
            )));
        }
        for file in found {
            manifests.read(
                &file.display().to_string(),
                &read_bytes(&file)?,
                Selection::InFolder,
            )?;
        }
    }
    Ok(manifests)
}
