//! The dashboard and the reports: one page, with its style and script inside it.

use anyhow::Result;
use paceline_journal::diagnosis::Diagnosis;
use serde::Serialize;

use super::sheet::Sheet;
use crate::state::random_bytes;

const TEMPLATE: &str = include_str!("web/page.html");
const STYLE: &str = include_str!("web/style.css");
const SHARED_MODULES: [&str; 4] = [
    include_str!("web/elements.js"),
    include_str!("web/patch.js"),
    include_str!("web/plot.js"),
    include_str!("web/panels.js"),
];

pub fn dashboard(gateway_url: &str) -> Result<String> {
    let modules = [
        include_str!("web/fleet.js"),
        include_str!("web/period.js"),
        include_str!("web/live.js"),
        include_str!("web/recorded.js"),
        include_str!("web/dashboard.js"),
    ];
    page(&modules, "'self'", &gateway_url)
}

pub fn report(diagnosis: &Diagnosis) -> Result<String> {
    standalone(include_str!("web/report.js"), diagnosis)
}

pub fn sheet(sheet: &Sheet) -> Result<String> {
    standalone(include_str!("web/sheet.js"), sheet)
}

fn standalone(module: &str, data: &impl Serialize) -> Result<String> {
    page(&[module], "'none'", data)
}

fn page(modules: &[&str], may_connect_to: &str, data: &impl Serialize) -> Result<String> {
    // With no `<`, no name can close the element that holds it.
    let data = &serde_json::to_string(data)?.replace('<', "\\u003c");
    // Joined into one module, they need no imports, and the build needs no bundler.
    let after_imports = |module| str::rsplit_once(module, ".js\";").map_or(module, |(_, rest)| rest);
    let script: String = SHARED_MODULES.iter().chain(modules).copied().map(after_imports).collect();
    Ok(TEMPLATE
        .replace("{nonce}", &blake3::Hash::from(random_bytes()?).to_hex())
        .replace("{connect}", may_connect_to)
        .replace("{style}", STYLE)
        .replace("{script}", &script)
        // Last, so that nothing in it is taken for a placeholder.
        .replace("{data}", data))
}
