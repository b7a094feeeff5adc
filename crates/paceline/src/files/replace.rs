//! Replaces a file by a finished copy, so that a kill leaves the one or the other.

use std::{
    fs::File,
    io::{self, BufWriter},
    path::Path,
};

use tempfile::NamedTempFile;

/// Gives the new file, which only its owner can read unless `write` changes that.
pub fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> io::Result<File> {
    let copy = NamedTempFile::with_prefix_in(".paceline-", folder_of(path))?;
    let mut writer = BufWriter::new(copy.as_file());
    write(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    Ok(copy.persist(path)?)
}

/// Makes a replacement or a removal of the file outlast a power cut.
pub fn sync_name(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("."))
}
