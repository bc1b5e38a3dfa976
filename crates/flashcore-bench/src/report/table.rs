//! Markdown tables, and the text and figures in their cells.

/// A row's cells, each with the heading of its column. All rows of a table have the same headings.
pub type Row = Vec<(&'static str, String)>;

/// Text that cannot break out of a table's cell or become markup.
pub fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if "|\\`*[]<>&#".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character.is_control() { ' ' } else { character });
    }
    escaped
}

/// A table, without the columns that are empty in every row.
pub fn table(rows: &[Row]) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let is_used = |&column: &usize| rows.iter().any(|row| !row[column].1.is_empty());
    let columns: Vec<usize> = (0..first.len()).filter(is_used).collect();
    let line = |cell: &dyn Fn(usize) -> String| {
        let cells: Vec<String> = columns.iter().map(|&column| cell(column)).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    let mut text = line(&|column| first[column].0.into());
    text += &line(&|_| "---".into());
    for row in rows {
        text += &line(&|column| escape(&row[column].1));
    }
    text
}

/// Three significant digits, or more before the point.
pub fn figure(value: f64) -> String {
    let magnitude = value.abs().max(1e-9).log10().floor();
    let decimals = (2.0 - magnitude).clamp(0.0, 9.0) as usize;
    format!("{value:.decimals$}")
}

/// An empty cell if there is no value.
pub fn cell<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}
