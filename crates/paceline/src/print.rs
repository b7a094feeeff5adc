//! Tables and JSON, as a terminal shows them.

use std::io::Write;

use anyhow::Result;
use comfy_table::{CellAlignment, Row, Table, presets::NOTHING};
use paceline_journal::text::printable;
use serde::Serialize;

/// Its first `labels` columns are aligned left, and the figures after them right.
pub fn table(heads: impl Into<Row>, rows: impl IntoIterator<Item = impl Into<Row>>, labels: usize) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(heads).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.column_iter_mut().skip(labels).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}

/// One line. JSON allows some characters that steer a terminal to stand as they are, so those are escaped.
pub fn write_json(mut out: impl Write, value: &impl Serialize) -> Result<()> {
    Ok(writeln!(out, "{}", printable(&serde_json::to_string(value)?))?)
}
