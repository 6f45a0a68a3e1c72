//! Text for a terminal.

/// Lines in which each column is as wide as its widest cell. Those from `numbers_from` on are set
/// to the right.
pub(crate) fn table(rows: &[Vec<String>], numbers_from: usize) -> Vec<String> {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < numbers_from { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        });
        Vec::from_iter(cells).join("  ").trim_end().into()
    };
    rows.iter().map(line).collect()
}

/// An engine's text, without the control characters that a terminal would obey.
pub(crate) fn printable(text: &str, longest: usize) -> String {
    let escaped = |c: char| {
        if matches!(c, '"' | '\'' | '\\') { c.into() } else { c.escape_debug().to_string() }
    };
    let cut = if text.chars().count() > longest { "…" } else { "" };
    text.chars().take(longest).map(escaped).collect::<String>() + cut
}
