//! Reading what `-f` names: files, folders, or `-` for standard input.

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

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_manifest(path: &Path) -> bool {
    let Some(extension) = path.extension() else { return false };
    ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// Collects the manifests under a folder, in the order of their names. It skips hidden entries, and
/// visits a folder only once, however many links lead to it.
fn find_manifests(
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
        if is_hidden(&path) {
            continue;
        }
        if path.is_dir() {
            find_manifests(&path, visited, found)?;
        } else if is_manifest(&path) {
            found.push(path);
        }
    }
    Ok(())
}

pub fn read(paths: &[PathBuf]) -> Result<Manifests, InputError> {
    read_into(Manifests::default(), paths)
}

pub fn read_into(mut manifests: Manifests, paths: &[PathBuf]) -> Result<Manifests, InputError> {
    visit(paths, |name, bytes, selection| manifests.read(name, bytes, selection))?;
    Ok(manifests)
}

/// Calls `read` with the name and the content of each file.
pub fn visit(
    paths: &[PathBuf],
    mut read: impl FnMut(&str, &[u8], Selection) -> Result<(), InputError>,
) -> Result<(), InputError> {
    for path in paths {
        if !path.is_dir() {
            read(&name_of(path), &read_bytes(path)?, Selection::Named)?;
            continue;
        }
        let mut found = Vec::new();
        find_manifests(path, &mut BTreeSet::new(), &mut found)?;
        if found.is_empty() {
            return Err(InputError(format!(
                "{}: the folder holds no .yaml, .yml or .json file",
                path.display()
            )));
        }
        for file in found {
            read(&name_of(&file), &read_bytes(&file)?, Selection::InFolder)?;
        }
    }
    Ok(())
}

pub fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}
