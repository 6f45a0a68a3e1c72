//! A server that is no engine: a web app with a login route.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

/// Every reply says what was asked, in `x-asked`, and has the request's body as its own.
///
/// `/verify` judges a login, `/echo` returns each chunk as it comes, and `/hold` never ends. With
/// `needs_key`, every request without one gets 401.
pub fn start(name: &'static str, needs_key: bool) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            std::thread::spawn(move || serve(name, needs_key, &stream));
        }
    });
    address
}

fn serve(name: &str, needs_key: bool, mut stream: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    stream.set_nodelay(true)?;
    loop {
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let Some((asked, version)) = head.first().and_then(|it| it.rsplit_once(' ')) else {
            return Ok(());
        };
        let header = |wanted: &str| {
            let mut all = head.iter().filter_map(|line| line.split_once(": "));
            all.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |it| it.1)
        };
        let (path, seen) = (asked.split_once(' ').unwrap().1, header("x-seen"));
        let common = format!("x-mock-name: {name}\r\nx-asked: {asked} {seen}\r\n");
        if header("upgrade") == "websocket" {
            write!(
                stream,
                "HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
            )?;
            return io::copy(&mut reader, &mut stream).map(drop);
        }
        if ["/echo", "/hold"].contains(&path) {
            stream.write_all(
                format!("HTTP/1.1 200 OK\r\n{common}transfer-encoding: chunked\r\n\r\n").as_bytes(),
            )?;
            stream.write_all(b"2\r\nhi\r\n")?;
            return io::copy(&mut reader, &mut stream).map(drop);
        }
        let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let status = match (path, header("authorization")) {
            (_, "") if needs_key => "401 No",
            ("/verify", _) if body.windows(6).any(|it| it == b"secret") => "403 No",
            ("/verify", "Bearer sesame") => "200 OK\r\nx-user: ana\r\nset-cookie: s=1",
            ("/verify", "Bearer banned") => "403 No",
            ("/verify", "Bearer moved") => "302 Found\r\nlocation: /elsewhere",
            ("/verify", "Bearer crash") => "500 Oops",
            ("/verify", _) => {
                "401 No\r\nx-login: https://a.test/login\r\nwww-authenticate: Bearer realm=\"sso\""
            }
            _ => "200 OK",
        };
        let size = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\n{common}content-type: text/html\r\ncontent-length: {size}\r\n\r\n"
        );
        stream.write_all(&[head.as_bytes(), &body].concat())?;
        if version == "HTTP/1.0" {
            return Ok(());
        }
    }
}
