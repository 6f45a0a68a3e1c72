//! The corpus, second part: odd but legal HTTP.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::case::{
    ANSWER, CHAT_BODY, Case, ENGINE, HOST, JSON, MARK, MODEL, Then, head, reply, request,
};

const CHAT: &str = "POST /v1/chat/completions";
/// A route that the gateway reads, and one that it does not know.
const POSTS: [&str; 2] = [CHAT, "POST /custom/route"];
const CHUNKED: &str = "Transfer-Encoding: chunked\r\n";
const EVENTS: &str = "Content-Type: text/event-stream\r\n";
const STREAM_BODY: &str = r#"{"model":"smol:latest","stream":true,"stream_options":{},
    "messages":[{"role":"user","content":"hi"}]}"#;
const TOKEN: &str = r#"data: {"choices":[{"index":0,"delta":{"content":"hi"}}]}"#;
const FINISH: &str = r#"data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;

/// [`CHAT_BODY`] in each encoding, as Base64.
const COMPRESSED: [(&str, &str); 4] = [
    (
        "gzip",
        "H4sIAAAAAAACA6tWys1PSc1RslIqzs3PscpJLEktLlHSUcpNLS5OTE8tVrKKrlYqys9JBaooLU4tAkol5+eVpOaVAAUyMpVqY2sBxFx/QUMAAAA=",
    ),
    (
        "deflate",
        "eJyrVsrNT0nNUbJSKs7Nz7HKSSxJLS5R0lHKTS0uTkxPLVayiq5WKsrPSQWqKC1OLQJKJefnlaTmlQAFMjKVamNrARKdFu0=",
    ),
    ("br", "G0IA4JwHtq0jfUEsFi5b87XIHtvWTGubaxadrj4povMGDjlwCihrq/mBaw9IFOMAR/eTDhrh0hrSFSh9vsMN"),
    (
        "zstd",
        "KLUv/SBD5QEAMgQOFaCl6TX4u+S2ufz/SJZb/6/tY//fEGlICwLXaZrmiMenOLiu3RkJNRZAEFseJzaJlV3Ba2txZRQA",
    ),
];

pub fn cases() -> Vec<Case> {
    let mut cases = [targets(), methods(), uploads(), streams(), changed_requests()].concat();
    for line in POSTS {
        for group in [bodies, request_headers, connections, replies, errors] {
            cases.extend(group(line));
        }
    }
    cases
}

fn post(line: &str, name: &str, headers: &str) -> Case {
    Case::new(name, request(line, &format!("{JSON}{headers}"), CHAT_BODY))
}

fn chunks(body: &str, size: usize, extension: &str, trailers: &str) -> String {
    let chunk = |part: &[u8]| {
        format!("{:X}{extension}\r\n{}\r\n", part.len(), str::from_utf8(part).unwrap())
    };
    body.as_bytes().chunks(size).map(chunk).collect::<String>() + &format!("0\r\n{trailers}\r\n")
}

fn chat_of(content: &str) -> String {
    CHAT_BODY.replace("hi", content)
}

fn targets() -> Vec<Case> {
    let absolute = |path| format!("http://{HOST}{path}");
    let long = format!("/files?q={}", "a".repeat(7000));
    let reads = "/files/a%20b /files/a%2Fb /files/%C3%A9 /files/%e9 /files/100%25 /files/a+b \
        /files/a;v=1 /files/a:b@c /files/~a,b=c /files/a|b /files/[1] /files//a /files/./a \
        /files/x/../a /files/.hidden /files/ /FILES /files? /files?a=1&a=2&b /files?q=%20+%26%ff \
        /files?next=/a/../b?c /files?q={a:[1]} /files/a%2Fb.txt /files/%2e%2e/a";
    let reads = reads.split(' ').map(String::from).chain([absolute("/files?a=1"), long]);
    let posts = "/v1/chat/completions?api-version=2024-06-01 /v1/chat/completions/ \
        /v1/chat/%63ompletions //v1/chat/completions";
    let posts = posts.split(' ').map(String::from).chain([absolute("/v1/chat/completions")]);
    let reads = reads.map(|target| Case::new("", head(&format!("GET {target}"), "")));
    reads.chain(posts.map(|target| post(&format!("POST {target}"), "", ""))).collect()
}

fn methods() -> Vec<Case> {
    let get = |name, headers| Case::new(name, head("GET /bundle.js", headers));
    let browser = "Accept: text/html,application/xhtml+xml,*/*;q=0.8\r\nAccept-Encoding: gzip\r\n\
        User-Agent: Mozilla/5.0\r\nSec-Fetch-Mode: navigate\r\n";
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let handshake = format!(
        "{upgrade}Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n"
    );
    let socket =
        |name| Case::new(name, head(&format!("GET /v1/realtime?model={MODEL}"), &handshake));
    let preflight = "Origin: https://chat.example\r\nAccess-Control-Request-Method: POST\r\n";
    let allowed = "Allow: POST\r\n";
    let mut cases = vec![
        Case::new("from a browser", head("GET /", browser)).answered(reply(
            "200 OK",
            "Content-Type: text/html\r\n",
            "<title>Chat</title>",
        )),
        Case::new("", head("HEAD /bundle.js", "")),
        Case::new("missing", head("HEAD /bundle.js", "")).answered(reply("404 No", JSON, "{}")),
        Case::new("chunked", head("HEAD /bundle.js", ""))
            .answered(format!("HTTP/1.1 200 OK\r\n{CHUNKED}\r\n")),
        Case::new("", head("GET /v1/chat/completions", "")).answered(reply("405 No", allowed, "")),
        Case::new("", head("OPTIONS /v1/chat/completions", ""))
            .answered(reply("200 OK", allowed, "")),
        Case::new("preflight", head("OPTIONS /v1/chat/completions", preflight)),
        Case::new("with a body", request("GET /files", JSON, "{}")),
        Case::new("with no length", head("POST /v1/responses/resp_1/cancel", "")),
        Case::new("with no length", head("DELETE /v1/responses/resp_1", "")),
        get("a range", "Range: bytes=2-4\r\nIf-Range: \"v1\"\r\n").answered(reply(
            "206 Partial Content",
            "Content-Range: bytes 2-4/10\r\nAccept-Ranges: bytes\r\n",
            "234",
        )),
        get("a range that is ignored", "Range: bytes=2-4\r\n"),
        get("a range too far", "Range: bytes=20-\r\n").answered(reply(
            "416 No",
            "Content-Range: bytes */10\r\n",
            "",
        )),
        get("unchanged", "If-None-Match: \"v1\"\r\n")
            .answered("HTTP/1.1 304 Not Modified\r\nETag: \"v1\"\r\n\r\n"),
        get("unchanged, with a length", "If-None-Match: \"v1\"\r\n")
            .answered("HTTP/1.1 304 Not Modified\r\nContent-Length: 10\r\n\r\n"),
        socket("a WebSocket")
            .answered(format!(
                "HTTP/1.1 101 Switching Protocols\r\n{upgrade}\
                 Sec-WebSocket-Accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n"
            ))
            .then(Then::Talks(b"\x81\x82\0\0\0\0hi".into())),
        socket("a WebSocket that is refused").answered(reply("400 No", JSON, "{}")),
    ];
    for method in ["PUT", "PATCH", "DELETE", "PROPFIND"] {
        cases.push(post(&format!("{method} /files/a"), "", ""));
    }
    cases
}

/// Requests that the gateway must change or refuse in order to route and clamp.
fn changed_requests() -> Vec<Case> {
    let chat = |name, body: &str| Case::new(name, request(CHAT, JSON, body));
    vec![
        chat("the default model", &CHAT_BODY.replace(MODEL, "default")),
        chat("an unknown model", &CHAT_BODY.replace(MODEL, "unknown")),
        chat("a huge budget", &CHAT_BODY.replacen('{', r#"{"max_tokens":9999999,"#, 1)),
        chat("not JSON", "{not json"),
        chat("not JSON, but empty", ""),
        post("POST /v1/messages", "Anthropic's key", "X-Api-Key: k\r\n"),
    ]
}

fn uploads() -> Vec<Case> {
    let sound: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    let field = |name| format!("--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n");
    let model = format!("{}{MODEL}\r\n", field("\"model\"")).into_bytes();
    let file = [field("\"file\"; filename=\"a.wav\"").as_bytes(), &sound, b"\r\n"].concat();
    let form = |name, parts: &[&[u8]]| {
        let (kind, end) = ("Content-Type: multipart/form-data; boundary=b\r\n", b"--b--\r\n");
        let body = [&parts.concat(), &end[..]].concat();
        Case::new(name, request("POST /v1/audio/transcriptions", kind, body))
    };
    vec![
        form("the model first", &[&model, &file]),
        form("the model last", &[&file, &model]),
        form("no model", &[&file]),
        post("POST /v1/audio/speech", "", "").answered(reply(
            "200 OK",
            "Content-Type: audio/wav\r\n",
            &sound,
        )),
        Case::new("bytes", request("PUT /files/a", "", &sound)),
        Case::new("empty", request("POST /custom/route", "", "")),
        Case::new("no chunks", head("POST /custom/route", CHUNKED) + "0\r\n\r\n"),
    ]
}

fn bodies(line: &str) -> Vec<Case> {
    let chunked = |name, headers: &str, body: String| {
        Case::new(name, head(line, &format!("{JSON}{CHUNKED}{headers}")) + &body)
    };
    let with_body = |name, body: String| Case::new(name, request(line, JSON, body));
    let expects = format!("{JSON}Expect: 100-continue\r\nContent-Length: {}\r\n", CHAT_BODY.len());
    let large = chat_of(&"word ".repeat(400_000));
    let mut cases = vec![
        chunked("chunked", "", chunks(CHAT_BODY, 30, "", "")),
        chunked("chunks of one byte", "", chunks(CHAT_BODY, 1, "", "")),
        chunked("chunk extensions", "", chunks(CHAT_BODY, 30, ";a=1;b=\"c d\"", "")),
        chunked("trailers", "Trailer: X-Sum\r\n", chunks(CHAT_BODY, 30, "", "X-Sum: 1\r\n")),
        chunked("large and chunked", "", chunks(&large, 70_000, "", "")),
        with_body("large", large),
        with_body("white space", format!("\r\n\t {} \n", CHAT_BODY.replace(',', " ,\n"))),
        with_body("escapes", chat_of(r"\ud83d\ude00 \ud83d \u0000 \/ é")),
        with_body("a prompt of one newline", chat_of(r"\n")),
        with_body("odd numbers", CHAT_BODY.replacen('{', r#"{"seed":1E+30,"top_p":1.000,"#, 1)),
        Case::new("no type", request(line, "", CHAT_BODY)),
        Case::new(
            "a charset",
            request(line, "Content-Type: application/json; charset=utf-8\r\n", CHAT_BODY),
        ),
        Case::new("waits to continue", head(line, &expects))
            .then(Then::Continues(CHAT_BODY.into())),
        Case::new("does not wait to continue", head(line, &expects) + CHAT_BODY),
        post(line, "identity", "Content-Encoding: identity\r\n"),
    ];
    for (encoding, body) in COMPRESSED {
        let headers = format!("{JSON}Content-Encoding: {encoding}\r\n");
        let body = BASE64_STANDARD.decode(body).unwrap();
        cases.push(Case::new(encoding, request(line, &headers, body)));
    }
    cases
}

fn request_headers(line: &str) -> Vec<Case> {
    let many: String = (0..90).map(|number| format!("X-Field-{number}: {number}\r\n")).collect();
    let long = format!("Authorization: Bearer {0}\r\nCookie: a={0}\r\n", "k".repeat(7000));
    let in_odd_case = format!(
        "{line} HTTP/1.1\r\nhOST:{HOST}\r\n{MARK}:1\r\ncONTENT-tYPE:application/json\r\n\
         TRANSFER-ENCODING: Chunked\r\n\r\n{}",
        chunks(CHAT_BODY, 30, "", "")
    );
    let mut cases = vec![Case::new("headers in odd case", in_odd_case)];
    for (name, headers) in [
        ("repeated headers", "X-Tag: a\r\nAccept: */*\r\nx-tag: b\r\nX-Tag: a\r\n"),
        ("odd values", "X-Empty:\r\nX-Padded:   a  b   \r\nX-Name: é\r\nX_Under: 1\r\n"),
        ("many headers", &many),
        ("long headers", &long),
        ("cookies", "Cookie: a=1; b=2\r\nCookie: c=3\r\n"),
        ("keys", "Authorization: Bearer k\r\nX-Api-Key: k\r\nAnthropic-Version: 2023-06-01\r\n"),
        ("tracing", "X-Request-Id: mine\r\nTraceparent: 00-01-02-01\r\nVia: 1.1 front\r\n"),
        ("from a proxy", "X-Forwarded-For: 192.0.2.1\r\nForwarded: for=192.0.2.1\r\n"),
        ("hop by hop", "Connection: keep-alive\r\nKeep-Alive: timeout=5\r\nTE: trailers\r\n"),
        ("takes compression", "Accept-Encoding: gzip, br\r\n"),
        ("from its own page", &format!("Origin: http://{HOST}\r\n")),
        ("from another page", "Origin: https://chat.example\r\n"),
    ] {
        cases.push(post(line, name, headers));
    }
    cases
}

fn connections(line: &str) -> Vec<Case> {
    let plain = String::from_utf8(request(line, JSON, CHAT_BODY)).unwrap();
    let old = plain.replace("HTTP/1.1", "HTTP/1.0");
    let in_chunks = format!("HTTP/1.1 200 OK\r\n{JSON}{CHUNKED}\r\n{}", chunks(ANSWER, 50, "", ""));
    let interrupted = |name, bytes: &str, replies| {
        Case::new(name, &*plain).slowly().then(Then::Interrupts(bytes.into(), replies))
    };
    // Java's client offers HTTP/2 like this.
    let h2c = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n";
    vec![
        Case::new("HTTP/1.0", &*old),
        Case::new("HTTP/1.0 with no host", old.replace(&format!("Host: {HOST}\r\n"), "")),
        Case::new("HTTP/1.0 and a chunked reply", old).answered(in_chunks),
        post(line, "closes", "Connection: close\r\n"),
        post(line, "offers h2c", h2c),
        Case::new("a CRLF before", format!("\r\n{plain}")),
        Case::new("a CRLF after", format!("{plain}\r\n")).slowly(),
        Case::new("pipelined", plain.repeat(3)).then(Then::ReadsSeveral(3)),
        Case::new("pipelined with a CRLF", format!("{plain}\r\n{plain}"))
            .then(Then::ReadsSeveral(2)),
        interrupted("a CRLF during the reply", "\r\n", 1),
        interrupted("a request during the reply", &plain, 2),
    ]
}

fn replies(line: &str) -> Vec<Case> {
    let answered = |name: &str, reply: Vec<u8>| post(line, name, "").answered(reply);
    let with_headers =
        |name, more: &str| answered(name, reply("200 OK", &format!("{JSON}{more}"), ANSWER));
    let raw = |name, text: String| answered(name, text.into());
    let after = |interim: &str| [interim.into(), reply("200 OK", JSON, ANSWER)].concat();
    let gzipped = BASE64_STANDARD.decode(COMPRESSED[0].1).unwrap();
    let trailed = chunks(ANSWER, 7, ";a=1", "X-Sum: 1\r\n");
    let large = ANSWER.replace("c-1", &"c".repeat(3 << 20));
    let mut cases = vec![
        with_headers("sets cookies", "Set-Cookie: a=1; Path=/\r\nSet-Cookie: b=2; HttpOnly\r\n"),
        with_headers("odd reply headers", "x-TAG: a\r\nX-Tag: b\r\nX-Empty:\r\nX-Name: é\r\n"),
        with_headers("a long reply header", &format!("X-Long: {}\r\n", "a".repeat(3000))),
        with_headers("caching", "Cache-Control: max-age=5\r\nETag: W/\"1\"\r\nVary: Accept\r\n"),
        with_headers("the engine's request id", "X-Request-Id: engines\r\n"),
        with_headers("the engine's CORS", "Access-Control-Allow-Origin: *\r\n"),
        with_headers("the engine closes", "Connection: close\r\n"),
        with_headers("a refresh", &format!("Refresh: 5; url=http://{ENGINE}/next\r\n")),
        raw("a chunked reply", format!("HTTP/1.1 200 OK\r\n{JSON}{CHUNKED}\r\n{trailed}")),
        raw(
            "ended by closing",
            format!("HTTP/1.1 200 OK\r\n{JSON}Connection: close\r\n\r\n{ANSWER}"),
        ),
        raw("an HTTP/1.0 reply", format!("HTTP/1.0 200 OK\r\n{JSON}\r\n{ANSWER}")),
        answered("no reason phrase", reply("200 ", JSON, ANSWER)),
        answered("an untyped reply", reply("200 OK", "", ANSWER)),
        answered("a large reply", reply("200 OK", JSON, large)),
        answered("accepted", reply("202 Accepted", JSON, r#"{"id":"job-1"}"#)),
        answered(
            "a compressed reply",
            reply("200 OK", &format!("{JSON}Content-Encoding: gzip\r\n"), gzipped),
        ),
        answered("100 first", after("HTTP/1.1 100 Continue\r\n\r\n")),
        answered("103 first", after("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n")),
    ];
    // To inference that is a failure, like any empty reply.
    cases.extend(
        (line != CHAT).then(|| raw("no content", "HTTP/1.1 204 No Content\r\n\r\n".into())),
    );
    for (status, location) in [
        ("307 Temporary Redirect", format!("http://{ENGINE}/v1/other/?a=%20")),
        ("301 Moved Permanently", format!("http://{ENGINE}/")),
        ("302 Found", "/login".into()),
        ("303 See Other", "../next".into()),
        ("308 Permanent Redirect", "https://elsewhere.example/a".into()),
    ] {
        cases.push(answered(status, reply(status, &format!("Location: {location}\r\n"), "moved")));
    }
    cases
}

fn errors(line: &str) -> Vec<Case> {
    let error = |text: &str| format!(r#"{{"error": {{"message": "{text}"}}}}"#);
    let html = "Content-Type: text/html\r\n";
    let kinds = [
        ("400 Bad Request", JSON, error("no")),
        ("401 Unauthorized", "WWW-Authenticate: Bearer\r\n", error("no")),
        ("403 Forbidden", "", String::new()),
        ("404 Not Found", html, "<h1>No</h1>".into()),
        ("413 Too Large", JSON, error("no")),
        ("418 Unusual", JSON, error("no")),
        // A validation error quotes the request.
        ("422 Large", JSON, error(&"a".repeat(2 << 20))),
        ("429 Too Many Requests", "Retry-After: 1\r\n", error("no")),
        ("429 No Advice", JSON, error("no")),
        ("500 Internal Server Error", JSON, error("no")),
        ("500 Large", html, "trace\n".repeat(400_000)),
        ("501 Not Implemented", JSON, error("no")),
        ("503 Service Unavailable", "Retry-After: 1\r\n", error("no")),
    ];
    let case =
        |(status, headers, body)| post(line, status, "").answered(reply(status, headers, body));
    kinds.map(case).into()
}

fn streams() -> Vec<Case> {
    let text = format!("{TOKEN}\n\n{FINISH}\n\ndata: [DONE]\n\n");
    let ask = |name, line| Case::new(name, request(line, JSON, STREAM_BODY));
    let in_chunks = |text: &str, size| {
        format!("HTTP/1.1 200 OK\r\n{EVENTS}{CHUNKED}\r\n{}", chunks(text, size, "", ""))
    };
    let mut cases = Vec::new();
    for line in POSTS {
        let old =
            String::from_utf8(request(line, JSON, STREAM_BODY)).unwrap().replace("/1.1", "/1.0");
        let commented = text.replacen("\n\n", "\n\n: ping\n\nid: 7\nretry: 10\n", 1);
        cases.extend([
            ask("a stream cut inside its events", line).answered(in_chunks(&text, 7)),
            ask("a stream with CRLF", line).answered(in_chunks(&text.replace('\n', "\r\n"), 50)),
            ask("a stream with comments", line).answered(in_chunks(&commented, 50)),
            ask("a stream with no spaces", line).answered(in_chunks(&text.replace(": ", ":"), 50)),
            ask("a stream with a length", line).answered(reply("200 OK", EVENTS, &text)),
            ask("a stream ended by closing", line)
                .answered(format!("HTTP/1.1 200 OK\r\n{EVENTS}Connection: close\r\n\r\n{text}")),
            ask("a stream answered whole", line),
            ask("a stream and a CRLF", line)
                .answered(in_chunks(&text, 50))
                .slowly()
                .then(Then::Interrupts("\r\n".into(), 1)),
            Case::new("a stream for HTTP/1.0", old).answered(in_chunks(&text, 50)),
        ]);
    }
    cases
}
