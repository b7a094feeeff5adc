//! A program may load a company gateway's key and base URL from a `.env` file. That does not replace the base URL
//! that `exec` sets, so the key and the prompts would go to the API.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{self, Path},
};

use anyhow::{Result, bail};
use paceline_claude::BASE_URL_VARIABLES;

use crate::{files::lines::name_of, proxy::Origin};

const NAMES: [&str; 2] = [".env", ".env.local"];

/// Loaders look in the working folder or the script's, and in those above. The URL is not taken for the upstream,
/// because the program may never load that file, and its key would then go to a stranger.
pub fn ensure_no_other_upstream(command: &[OsString]) -> Result<()> {
    let scripts = command.iter().flat_map(path::absolute).filter(|path| path.is_file()).collect::<Vec<_>>();
    let places: Vec<_> = env::current_dir().into_iter().chain(scripts).collect();
    for folder in places.iter().flat_map(|place| place.ancestors()) {
        for file in NAMES.map(|name| folder.join(name)) {
            if let Some(variable) = other_base_url(&file) {
                bail!(
                    "{} sets {variable}, which the command would not use under exec; say with --upstream where its \
                     calls are to go",
                    name_of(&file)
                );
            }
        }
    }
    Ok(())
}

/// The name of a variable that points elsewhere than the API.
fn other_base_url(file: &Path) -> Option<String> {
    // Reading a pipe, which a password manager may put there, would use it up.
    let bytes = file.is_file().then(|| fs::read(file))?.ok()?;
    // A value that is made of other variables could be anything.
    let text = String::from_utf8_lossy(&bytes).replace('$', "_");
    let is_api = |url: &str| Origin::parse(url, "").is_ok_and(|it| it.has_same_host(&Origin::anthropic()));
    // Line by line, so that one odd line hides no others.
    let lines = text.trim_start_matches('\u{feff}').lines();
    let mut settings = lines.flat_map(|line| dotenvy::from_read_iter(line.as_bytes())).flatten();
    let is_other = |(name, url): &(String, String)| {
        BASE_URL_VARIABLES.contains(&&*name.to_uppercase()) && !url.is_empty() && !is_api(url)
    };
    settings.find(is_other).map(|(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_names_another_upstream_is_found_however_it_is_saved() {
        let folder = tempfile::tempdir().unwrap();
        let script = folder.path().join("app/main.py");
        fs::create_dir(script.parent().unwrap()).unwrap();
        fs::write(&script, "").unwrap();
        for (text, is_other) in [
            ("ANTHROPIC_BASE_URL=https://llm.test", true),
            ("\u{feff}export ANTHROPIC_BASE_URL = \"https://llm.test\" # ours\r\nA=1\r\n", true),
            ("A=it's odd\n\nanthropic_api_base='https://llm.test/v1'", true),
            ("GATEWAY=https://llm.test\nANTHROPIC_BASE_URL=${GATEWAY}", true),
            ("ANTHROPIC_BASE_URL=https://api.anthropic.com/v1\r\n", false),
            ("# ANTHROPIC_BASE_URL=https://llm.test\nANTHROPIC_BASE_URL=\nANTHROPIC_API_KEY=k", false),
        ] {
            fs::write(folder.path().join(".env"), text).unwrap();
            let checked = ensure_no_other_upstream(&["python".into(), script.clone().into()]);
            assert_eq!(checked.is_err(), is_other, "{text}");
        }
    }
}
