//! nginx's configuration syntax, as `ngx_conf_read_token` reads it.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;
use std::sync::Arc;

use crate::config::reader::{Origin, Reader, quote};

pub(super) const DEEPEST: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Directive {
    pub(super) name: String,
    pub(super) args: Vec<String>,
    pub(super) block: Option<Vec<Directive>>,
    pub(super) origin: Origin,
}

impl Directive {
    pub(super) fn children(&self) -> &[Directive] {
        self.block.as_deref().unwrap_or_default()
    }

    /// The argument of a directive that takes exactly one.
    pub(super) fn argument(&self, reader: &mut Reader) -> Option<&str> {
        if let ([argument], None) = (self.args.as_slice(), &self.block) {
            return Some(argument);
        }
        let message = format!("{} takes one argument; is a `;` missing?", quote(&self.name));
        reader.accept(&self.origin, Err(message))
    }

    /// Whether it is a `location @name`, which only `error_page` and `try_files` lead to.
    pub(super) fn is_named_location(&self) -> bool {
        self.name == "location" && self.args.first().is_some_and(|name| name.starts_with('@'))
    }

    /// Whether its only argument is `word`.
    pub(super) fn says(&self, word: &str) -> bool {
        matches!(self.args.as_slice(), [argument] if argument.eq_ignore_ascii_case(word))
    }
}

pub(super) fn named<'a>(
    block: &'a [Directive],
    name: &'static str,
) -> impl Iterator<Item = &'a Directive> {
    block.iter().filter(move |directive| directive.name == name)
}

/// The directives of one file, with its `include`s left in place.
pub(super) fn parse(text: &str, file: &Path, reader: &mut Reader) -> Option<Vec<Directive>> {
    let mut parser = Parser { chars: text.chars().peekable(), line: 1, file: file.into() };
    let directives = parser.block(0);
    reader.accept(&parser.origin(), directives)
}

struct Parser<'a> {
    chars: Peekable<Chars<'a>>,
    line: usize,
    file: Arc<Path>,
}

type SyntaxResult<T> = Result<T, &'static str>;

/// A file from a web page has no-break spaces between its words.
fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\n' | '\u{a0}')
}

impl Parser<'_> {
    fn origin(&self) -> Origin {
        Origin::Line(self.file.clone(), self.line)
    }

    fn next_if(&mut self, wanted: impl FnOnce(char) -> bool) -> Option<char> {
        let next = self.chars.next_if(|&c| wanted(c));
        self.line += usize::from(next == Some('\n'));
        next
    }

    fn next(&mut self) -> Option<char> {
        self.next_if(|_| true)
    }

    fn skip_line(&mut self) {
        while self.next_if(|c| c != '\n').is_some() {}
    }

    fn block(&mut self, depth: usize) -> SyntaxResult<Vec<Directive>> {
        if depth > DEEPEST {
            return Err("blocks are nested too deeply");
        }
        let mut directives = Vec::new();
        let mut open: Option<Directive> = None;
        loop {
            match self.next() {
                Some(c) if is_space(c) => {}
                Some('#') => self.skip_line(),
                Some(';') => directives.push(open.take().ok_or("unexpected `;`")?),
                Some('{') => {
                    let mut directive = open.take().ok_or("unexpected `{`")?;
                    let is_lua = directive.name.ends_with("_by_lua_block");
                    directive.block =
                        Some(if is_lua { self.lua()? } else { self.block(depth + 1)? });
                    directives.push(directive);
                }
                Some('}') | None if open.is_some() => return Err("a `;` is missing before here"),
                Some('}') if depth == 0 => return Err("unexpected `}`"),
                None if depth > 0 => return Err("the file ends where a `}` is expected"),
                Some('}') | None => return Ok(directives),
                Some(first) => {
                    let origin = self.origin();
                    let word = self.word(first)?;
                    match &mut open {
                        Some(directive) => directive.args.push(word),
                        None => {
                            open =
                                Some(Directive { name: word, args: vec![], block: None, origin });
                        }
                    }
                }
            }
        }
    }

    fn word(&mut self, first: char) -> SyntaxResult<String> {
        let mut word = String::new();
        if matches!(first, '"' | '\'') {
            loop {
                match self.next().ok_or("the file ends inside quotes")? {
                    c if c == first => break,
                    c => self.push(&mut word, c),
                }
            }
            return match self.chars.peek() {
                Some(&c) if !is_space(c) && !";{)".contains(c) => {
                    Err("text follows a closing quote")
                }
                _ => Ok(word),
            };
        }
        let mut last = first;
        loop {
            self.push(&mut word, last);
            match self.next_if(|c| !is_space(c) && c != ';' && (c != '{' || last == '$')) {
                Some(c) => last = c,
                None => return Ok(word),
            }
        }
    }

    fn push(&mut self, word: &mut String, c: char) {
        if c != '\\' {
            return word.push(c);
        }
        match self.next() {
            Some('t') => word.push('\t'),
            Some('r') => word.push('\r'),
            Some('n') => word.push('\n'),
            Some(c @ ('"' | '\'' | '\\')) => word.push(c),
            other => word.extend(['\\'].into_iter().chain(other)),
        }
    }

    /// Skips OpenResty's Lua up to the brace that closes its block.
    fn lua(&mut self) -> SyntaxResult<Vec<Directive>> {
        const UNCLOSED: &str = "the file ends inside a Lua block";
        let mut depth = 1_usize;
        while depth > 0 {
            match self.next().ok_or(UNCLOSED)? {
                '{' => depth += 1,
                '}' => depth -= 1,
                '[' => drop(self.lua_long_string()),
                '-' if self.next_if(|c| c == '-').is_some() => {
                    let is_long = self.next_if(|c| c == '[').is_some() && self.lua_long_string();
                    if !is_long {
                        self.skip_line();
                    }
                }
                quote @ ('"' | '\'') => loop {
                    match self.next().ok_or(UNCLOSED)? {
                        '\\' => drop(self.next()),
                        c if c == quote => break,
                        _ => {}
                    }
                },
                _ => {}
            }
        }
        Ok(Vec::new())
    }

    /// After a `[`, skips `==[ ... ]==]` if that follows.
    fn lua_long_string(&mut self) -> bool {
        let level = std::iter::from_fn(|| self.next_if(|c| c == '=')).count();
        if self.next_if(|c| c == '[').is_none() {
            return false;
        }
        let (end, mut text) = (format!("]{}]", "=".repeat(level)), String::new());
        while !text.ends_with(&end) {
            let Some(c) = self.next() else { break };
            text.push(c);
        }
        true
    }
}
