//! The fields of a query, a urlencoded form and a multipart form, each with its place.

use std::borrow::Cow;

use memchr::memmem;
use url::form_urlencoded;

use super::json::Span;
use super::named_model::RequestPart;
use super::objects::object_in_field;
use super::{BatchInput, Mention, NamedModel, Problem};

const MOST_FIELDS: usize = 10_000;

pub(crate) struct Form<'a> {
    text: &'a [u8],
    fields: Vec<FormField<'a>>,
    part: fn(Span) -> RequestPart,
}

struct FormField<'a> {
    name: Cow<'a, str>,
    /// Where its value lies, as it is written.
    span: Span,
    is_file: bool,
}

/// A server might find other fields in it than the gateway does.
#[derive(Debug)]
pub(crate) struct Ambiguous;

impl<'a> Form<'a> {
    pub(crate) fn of_query(query: &'a str) -> Self {
        Self::urlencoded(query.as_bytes(), RequestPart::Query)
    }

    /// A body of another type has no fields.
    pub(crate) fn of_body(content_type: &str, body: &'a [u8]) -> Result<Self, Ambiguous> {
        let kind = content_type.to_ascii_lowercase();
        if kind.contains("multipart/") {
            let fields = multipart_fields(content_type, body)?;
            return Ok(Self { text: body, fields, part: RequestPart::Multipart });
        }
        let is_form = kind.contains("application/x-www-form-urlencoded");
        Ok(Self::urlencoded(if is_form { body } else { b"" }, RequestPart::UrlEncoded))
    }

    /// The last comes first, since most servers go by it.
    pub(crate) fn models(&self) -> Vec<NamedModel> {
        let named = self.fields.iter().rev().filter(|field| field.name == "model");
        named
            .filter_map(|it| NamedModel::new(&self.value(it), (self.part)(it.span.clone())))
            .collect()
    }

    /// If its only file is one. `mentions` gets the stored things that the file draws on.
    pub(crate) fn batch_input(&self, mentions: &mut Vec<Mention>) -> Option<BatchInput> {
        let mut files = self.fields.iter().filter(|field| field.is_file);
        let only = files.next().filter(|_| files.next().is_none())?;
        BatchInput::read(&self.text[only.span.clone()], mentions)
    }

    pub(crate) fn mentions(&self) -> impl Iterator<Item = Mention> {
        let plain = self.fields.iter().filter(|field| !field.is_file);
        plain.filter_map(|field| object_in_field(&field.name, || self.value(field)))
    }

    fn urlencoded(text: &'a [u8], part: fn(Span) -> RequestPart) -> Self {
        // A form can have as many fields as it has bytes, and few of them matter here.
        let matters = |it: &FormField<'_>| {
            it.name == "model" || object_in_field(&it.name, || "x".into()).is_some()
        };
        Self {
            text,
            fields: urlencoded_fields(text).filter(matters).take(MOST_FIELDS + 1).collect(),
            part,
        }
    }

    pub(crate) fn check_size(&self) -> Result<(), Problem> {
        match self.fields.len() > MOST_FIELDS {
            true => Err(Problem::invalid(format!("the form has over {MOST_FIELDS} fields"))),
            false => Ok(()),
        }
    }

    fn value(&self, field: &FormField<'_>) -> Cow<'a, str> {
        let written = &self.text[field.span.clone()];
        match (self.part)(0..0) {
            RequestPart::Multipart(_) => String::from_utf8_lossy(written),
            _ => decoded(written),
        }
    }
}

fn urlencoded_fields(form: &[u8]) -> impl Iterator<Item = FormField<'_>> {
    form.split(|&byte| byte == b'&').filter_map(|pair| {
        let (start, equals) = (form.element_offset(pair.first()?)?, memchr::memchr(b'=', pair)?);
        let name = decoded(&pair[..equals]);
        Some(FormField { name, span: start + equals + 1..start + pair.len(), is_file: false })
    })
}

/// A name or a value of a urlencoded form.
fn decoded(written: &[u8]) -> Cow<'_, str> {
    match form_urlencoded::parse(written).next().unwrap_or_default() {
        (text, _) if !written.contains(&b'=') => text,
        (before, after) => format!("{before}={after}").into(),
    }
}

/// The multipart crates copy the parts that they pass over, and give no positions.
fn multipart_fields<'a>(
    content_type: &str,
    body: &'a [u8],
) -> Result<Vec<FormField<'a>>, Ambiguous> {
    let delimiter = format!("--{}", parameter(content_type, "boundary")?.ok_or(Ambiguous)?);
    let (mut fields, mut start) = (Vec::new(), None);
    for at in memmem::find_iter(body, &delimiter) {
        if fields.len() > MOST_FIELDS {
            return Ok(fields);
        }
        // Some parsers also split after a bare line feed, and none in the middle of a line.
        match body[..at] {
            [] | [.., b'\r', b'\n'] => {}
            [.., b'\n' | b'\r'] => return Err(Ambiguous),
            _ => continue,
        }
        if let Some(start) = start.replace(at) {
            fields.push(part(body, start..at.saturating_sub(2))?);
        }
    }
    let last = start.map_or(body, |at| &body[at + delimiter.len()..]);
    if last.starts_with(b"--") { Ok(fields) } else { Err(Ambiguous) }
}

fn part(body: &[u8], span: Span) -> Result<FormField<'_>, Ambiguous> {
    let part = body.get(span.clone()).ok_or(Ambiguous)?;
    let blank_line = memmem::find(part, b"\r\n\r\n").ok_or(Ambiguous)?;
    let headers = String::from_utf8_lossy(&part[..blank_line]);
    let mut dispositions = headers
        .lines()
        .filter_map(|line| line.split_once(':'))
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case("content-disposition"));
    let (Some((_, disposition)), None) = (dispositions.next(), dispositions.next()) else {
        return Err(Ambiguous);
    };
    let name = parameter(disposition, "name")?.ok_or(Ambiguous)?;
    let is_file = disposition.to_ascii_lowercase().contains("filename");
    Ok(FormField {
        name: name.to_owned().into(),
        span: span.start + blank_line + 4..span.end,
        is_file,
    })
}

/// The value of `name` in a header of the form `kind; name="value"; ...`.
fn parameter<'a>(header: &'a str, name: &str) -> Result<Option<&'a str>, Ambiguous> {
    let parameters = header.split(';').filter_map(|parameter| parameter.split_once('='));
    let is_named =
        |key: &str| key.trim().split('*').next().is_some_and(|key| key.eq_ignore_ascii_case(name));
    let mut named = parameters.filter(|(key, _)| is_named(key));
    match (named.next(), named.next()) {
        (None, _) => Ok(None),
        (Some((key, value)), None) if !key.contains('*') && !value.contains(['\\', '%']) => {
            Ok(Some(value.trim().trim_matches('"')))
        }
        _ => Err(Ambiguous),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KIND: &str = "multipart/form-data; boundary=b";

    #[test]
    fn a_form_that_parsers_differ_on_is_not_read() {
        let form = |disposition: &str| {
            format!("--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\nm\r\n--b--\r\n")
        };
        assert_eq!(multipart_fields(KIND, form("name=model").as_bytes()).unwrap()[0].name, "model");
        let odd = ["name*=utf-8''model", "name=a; name=model", r#"name="mod\el""#].map(form);
        let cut = form("name=model").replace("--b--\r\n", "");
        for body in odd.into_iter().chain([form("name=model").replace("\r\n", "\n"), cut]) {
            assert!(multipart_fields(KIND, body.as_bytes()).is_err(), "{body}");
        }
    }

    proptest! {
        #![proptest_config(crate::api::seeded(256))]

        #[test]
        fn a_damaged_form_causes_no_panic(body in "(\r\n|--b|--|content-disposition:;name=model|x){0,16}") {
            for field in multipart_fields(KIND, body.as_bytes()).unwrap_or_default() {
                prop_assert!(body.get(field.span).is_some());
            }
        }

        #[test]
        fn a_query_reads_as_the_url_crate_reads_it(query in "([a%6+é]{1,3}=[a=%41+]{0,4}&){0,4}") {
            let own = urlencoded_fields(query.as_bytes());
            let own = own.map(|it| (it.name, decoded(&query.as_bytes()[it.span])));
            prop_assert_eq!(Vec::from_iter(own), Vec::from_iter(form_urlencoded::parse(query.as_bytes())));
        }
    }
}
