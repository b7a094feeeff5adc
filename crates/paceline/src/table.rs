//! Tables as a terminal shows them.

use comfy_table::{CellAlignment, Row, Table, presets::NOTHING};

/// Its first `labels` columns are aligned left, and the figures after them right.
pub fn table(heads: impl Into<Row>, rows: impl IntoIterator<Item = impl Into<Row>>, labels: usize) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(heads).add_rows(rows);
    table.column_iter_mut().skip(labels).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}
