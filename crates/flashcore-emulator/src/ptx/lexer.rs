//! Splits PTX into words, strings and punctuation.

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

pub(super) fn tokens(source: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut rest, mut line) = (Vec::new(), source, 1);
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let (length, keep) = match first {
            '/' if rest.starts_with("//") => (through("\n"), false),
            '/' if rest.starts_with("/*") => (through("*/"), false),
            '"' => (through("\""), true),
            _ => (word_length(rest).max(first.len_utf8()), !first.is_whitespace()),
        };
        let (text, after) = rest.split_at(length);
        if keep {
            tokens.push(Token { text, line });
        }
        line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        rest = after;
    }
    tokens
}

/// A word may hold `::`, as in `shared::cta`, but a single colon ends a label.
fn word_length(text: &str) -> usize {
    let mut length = 0;
    loop {
        match text.as_bytes()[length..] {
            [b':', b':', ..] => length += 2,
            [byte, ..] if byte.is_ascii_alphanumeric() || b"_$%.".contains(&byte) => length += 1,
            _ => return length,
        }
    }
}
