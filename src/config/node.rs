//! The tree that every source lowers into, and the YAML reader that builds one.
//!
//! A scalar stays text until a setting gives it a type, so `off` and `1.10` mean what they say.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::reader::{Origin, Reader};

const DEEPEST: usize = 32;
/// Aliases of aliases grow exponentially, so what they copy is bounded.
const MOST_COPIED_BYTES: usize = 32 << 20;

#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) origin: Origin,
    pub(super) kind: NodeKind,
    /// It matters only where no setting gives a scalar its type.
    pub(super) is_quoted: bool,
}

#[derive(Clone, Debug)]
pub(super) enum NodeKind {
    /// Nothing was written after the key.
    Blank,
    Null,
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) key: String,
    pub(super) origin: Origin,
    pub(super) value: Node,
}

impl Entry {
    pub(super) fn new(key: &str, value: Node) -> Self {
        Self { key: key.into(), origin: value.origin.clone(), value }
    }
}

impl Node {
    pub(super) fn new(origin: &Origin, kind: NodeKind) -> Self {
        Self { origin: origin.clone(), kind, is_quoted: false }
    }

    pub(super) fn text(origin: &Origin, text: impl Into<String>) -> Self {
        Self::new(origin, NodeKind::Text(text.into()))
    }

    pub(super) fn is_null(&self) -> bool {
        matches!(self.kind, NodeKind::Blank | NodeKind::Null)
    }

    /// `None` for anything but a scalar, which is not reported.
    pub(super) fn as_text(&self) -> Option<&str> {
        if let NodeKind::Text(text) = &self.kind { Some(text.trim()) } else { None }
    }

    pub(super) fn scalar(&self, reader: &mut Reader) -> Option<&str> {
        self.verbatim(reader).map(str::trim)
    }

    /// A scalar with the white space around it.
    pub(super) fn verbatim(&self, reader: &mut Reader) -> Option<&str> {
        let text = match &self.kind {
            NodeKind::Text(text) => Ok(text.as_str()),
            NodeKind::Blank | NodeKind::Null => Err("the value is missing"),
            NodeKind::List(_) => Err("expected one value, not a list"),
            NodeKind::Map(_) => Err("expected one value, not a mapping"),
        };
        reader.accept(&self.origin, text)
    }

    /// A lone value is a list of one.
    pub(super) fn items(&self) -> &[Node] {
        match &self.kind {
            NodeKind::Blank | NodeKind::Null => &[],
            NodeKind::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub(super) fn entries(&self, reader: &mut Reader) -> &[Entry] {
        match &self.kind {
            NodeKind::Map(entries) => return entries,
            NodeKind::Blank | NodeKind::Null => {}
            _ => reader.error(&self.origin, "expected `key: value`, with a space after the colon"),
        }
        &[]
    }

    /// Tells the uses of a repeated flag apart in messages.
    pub(super) fn number_items(&mut self) {
        if let NodeKind::List(items) = &mut self.kind {
            for (index, item) in items.iter_mut().enumerate() {
                item.origin = Origin::Named(format!("{} #{}", item.origin, index + 1));
            }
        }
    }
}

/// How large a tree is.
#[derive(Default)]
struct Extent {
    /// Of memory, roughly.
    bytes: usize,
    levels: usize,
}

impl Extent {
    fn of(node: &Node) -> Self {
        let flat = |text: &str| Self { bytes: text.len(), levels: 0 };
        let inside = match &node.kind {
            NodeKind::Blank | NodeKind::Null => Self::default(),
            NodeKind::Text(text) => flat(text),
            NodeKind::List(items) => items.iter().map(Self::of).fold(Self::default(), Self::beside),
            NodeKind::Map(entries) => {
                let each = entries.iter().map(|it| Self::of(&it.value).beside(flat(&it.key)));
                each.fold(Self::default(), Self::beside)
            }
        };
        Self { bytes: inside.bytes + size_of::<Entry>(), levels: inside.levels + 1 }
    }

    fn beside(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, levels: self.levels.max(other.levels) }
    }
}

/// Reads YAML or JSON. `locate` turns a line number into an origin.
pub(super) fn parse(
    text: &str,
    locate: &dyn Fn(usize) -> Origin,
    reader: &mut Reader,
) -> Option<Node> {
    let text = indent_with_spaces(text, locate, reader)?;
    let events = Parser::new_from_str(&text);
    Builder { text: &text, events, locate, reader, anchors: HashMap::new(), copied_bytes: 0 }
        .document()
}

/// YAML forbids tabs, but a file that starts every indent with one has a single meaning.
fn indent_with_spaces(
    text: &str,
    locate: &dyn Fn(usize) -> Origin,
    reader: &mut Reader,
) -> Option<String> {
    let is_content = |line: &str| line.trim_start().chars().next().is_some_and(|c| c != '#');
    let is_json = text.trim_start().starts_with('{');
    let uses_spaces = !is_json && text.lines().any(|l| l.starts_with(' ') && is_content(l));
    let mut spaced = String::with_capacity(text.len());
    for (index, line) in text.lines().enumerate() {
        let (indent, rest) = line.split_at(line.len() - line.trim_start().len());
        if uses_spaces && indent.contains('\t') && is_content(line) {
            reader.error(&locate(index + 1), "indented with a tab, but other lines use spaces");
            return None;
        }
        spaced.extend(indent.chars().map(|c| if c == '\t' { "  " } else { " " }));
        spaced.extend([&with_plain_separators(rest), "\n"]);
    }
    Some(spaced)
}

/// A line from a web page has no-break spaces where YAML needs plain ones. Those in a value stay.
fn with_plain_separators(line: &str) -> Cow<'_, str> {
    const QUOTED_OR_SEPARATOR: &str =
        r#"("(?:[^"\\]|\\.)*"|'[^']*')|(?:^-|[:,\[{])\s+|\s+(?:[#\]}]|$)"#;
    static PATTERN: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(QUOTED_OR_SEPARATOR).ok());
    let pattern = line.contains('\u{a0}').then(|| PATTERN.as_ref()).flatten();
    pattern.map_or(line.into(), |pattern| {
        pattern.replace_all(line, |found: &Captures<'_>| match found.get(1) {
            Some(quoted) => quoted.as_str().to_owned(),
            None => found[0].replace('\u{a0}', " "),
        })
    })
}

struct Builder<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    locate: &'a dyn Fn(usize) -> Origin,
    reader: &'a mut Reader,
    anchors: HashMap<usize, Node>,
    copied_bytes: usize,
}

impl<'a> Builder<'a> {
    fn document(&mut self) -> Option<Node> {
        let mut document = Node::new(&(self.locate)(1), NodeKind::Null);
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Some(document),
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (event, origin) => match self.node(event, origin, 0)? {
                    node if node.is_null() => {}
                    node if document.is_null() => document = node,
                    node => return self.fail(&node.origin, "a second document follows `---`"),
                },
            }
        }
    }

    fn next(&mut self) -> Option<(Event<'a>, Origin)> {
        match self.events.next_event() {
            Some(Ok((event, span))) => Some((event, (self.locate)(span.start.line()))),
            Some(Err(error)) => {
                let origin = (self.locate)(error.marker().line());
                let line = self.text.lines().nth(error.marker().line().saturating_sub(1));
                let hint = match line.unwrap_or_default() {
                    line if line.starts_with("```") => "; delete the lines of this Markdown fence",
                    line if line.contains("${") => {
                        "; inside brackets, write `$NAME`, or put `${NAME}` in quotes"
                    }
                    line if line.split(['{', ',']).any(|it| it.trim_start().starts_with('*')) => {
                        "; a name that starts with `*` needs quotes"
                    }
                    _ => "",
                };
                self.fail(&origin, &format!("not valid YAML: {}{hint}", error.info()))
            }
            None => self.fail(&(self.locate)(1), "not valid YAML: it ends too early"),
        }
    }

    fn node(&mut self, event: Event<'a>, origin: Origin, depth: usize) -> Option<Node> {
        if depth > DEEPEST {
            return self.fail(&origin, "nested too deeply");
        }
        let is_quoted = matches!(event, Event::Scalar(_, style, ..) if style != ScalarStyle::Plain);
        let (kind, anchor) = match event {
            Event::Scalar(_, _, _, Some(tag)) if !tag.is_yaml_core_schema() => {
                return self.fail(&origin, "a value that starts with `!` needs quotes");
            }
            Event::Scalar(text, style, anchor, _) => (self.scalar(&text, style, &origin), anchor),
            Event::SequenceStart(anchor, _) => (NodeKind::List(self.children(depth)?), anchor),
            Event::MappingStart(anchor, _) => {
                let children = self.children(depth)?;
                (NodeKind::Map(self.pair_up(children)), anchor)
            }
            Event::Alias(anchor) => return self.alias(anchor, &origin, depth),
            _ => return self.fail(&origin, "not valid YAML: a value is missing"),
        };
        let node = Node { origin, kind, is_quoted };
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        Some(node)
    }

    fn scalar(&mut self, text: &str, style: ScalarStyle, origin: &Origin) -> NodeKind {
        let plain = style == ScalarStyle::Plain;
        if text.contains(char::REPLACEMENT_CHARACTER) {
            self.reader.error(origin, "this line is not UTF-8; save the file as UTF-8");
        } else if plain && text.starts_with(['“', '”', '‘', '’', '„']) {
            self.reader.error(origin, "curly quotes; write straight ones");
        } else if plain && text.is_empty() {
            return NodeKind::Blank;
        } else if !plain || !matches!(text, "~" | "null" | "Null" | "NULL") {
            return NodeKind::Text(text.into());
        }
        NodeKind::Null
    }

    fn children(&mut self, depth: usize) -> Option<Vec<Node>> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd | Event::MappingEnd, _) => return Some(children),
                (event, origin) => children.push(self.node(event, origin, depth + 1)?),
            }
        }
    }

    /// A mapping's own keys beat those that `<<` merges in.
    fn pair_up(&mut self, children: Vec<Node>) -> Vec<Entry> {
        let (mut entries, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        let mut children = children.into_iter();
        while let (Some(Node { origin, kind, .. }), Some(value)) =
            (children.next(), children.next())
        {
            match kind {
                NodeKind::Text(key) if key == "<<" => {
                    for source in value.items() {
                        merged.extend_from_slice(source.entries(self.reader));
                    }
                }
                NodeKind::Text(key) if seen.insert(key.clone()) => {
                    entries.push(Entry { key, origin, value });
                }
                NodeKind::Text(key) => {
                    match (entries.iter_mut().find(|it| it.key == key), value.kind) {
                        // What `dio key` prints may be appended to a file that has clients.
                        (
                            Some(Entry { value: Node { kind: NodeKind::List(all), .. }, .. }),
                            NodeKind::List(more),
                        ) if key == "clients" => all.extend(more),
                        _ => self.reader.error(&origin, "this key is given twice"),
                    }
                }
                _ => self.reader.error(&origin, "a key must be plain text"),
            }
        }
        entries.extend(merged.into_iter().filter(|entry| seen.insert(entry.key.clone())));
        entries
    }

    fn alias(&mut self, anchor: usize, origin: &Origin, depth: usize) -> Option<Node> {
        let Some(node) = self.anchors.get(&anchor) else {
            return self.fail(origin, "an alias inside its own anchor");
        };
        let Extent { bytes, levels } = Extent::of(node);
        self.copied_bytes += bytes;
        if self.copied_bytes > MOST_COPIED_BYTES || depth + levels > DEEPEST {
            return self.fail(origin, "the aliases expand to too much");
        }
        Some(node.clone())
    }

    fn fail<T>(&mut self, origin: &Origin, message: &str) -> Option<T> {
        self.reader.error(origin, message);
        None
    }
}
