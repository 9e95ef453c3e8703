//! Terminal text. Styles are stripped on the way out unless a terminal wants them.

use anstyle::{AnsiColor, Style};
use comfy_table::{CellAlignment, Table, presets};

use super::printable;

pub const HEADING: Style = Style::new().bold();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const GOOD: Style = AnsiColor::Green.on_default();

pub fn styled(style: Style, text: &str) -> String {
    format!("{style}{}{style:#}", printable(text))
}

/// Lays out a table. A header that starts with a space marks a right-aligned column of figures.
pub fn columns<const N: usize>(
    headers: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(headers.map(str::trim_start));
    table.add_rows(
        rows.into_iter()
            .map(|row| row.map(|cell| printable(if cell.is_empty() { "-" } else { &cell }))),
    );
    for (column, header) in table.column_iter_mut().zip(headers) {
        column.set_padding((0, 2));
        column.set_cell_alignment(if header.starts_with(' ') {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    let text = table.trim_fmt();
    let (head, body) = text.split_once('\n').unwrap_or((&text, ""));
    format!("{}\n{body}", styled(HEADING, head))
}
