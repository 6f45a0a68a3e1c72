//! How a command reaches the admin API: on the control socket, or over HTTP.

use std::error::Error;
use std::time::Duration;

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::{AdminCall, ControlRequest, GatewayChoice};
use crate::fleet::web;
use crate::table::printable;

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct AdminChoice {
    /// The gateway's admin or data address, in place of its control socket. For https, the
    /// variable SSL_CERT_FILE can name the authority to trust
    #[arg(long = "url", id = "admin_url", value_name = "URL", value_parser = parse_url, conflicts_with_all = ["port", "socket"])]
    url: Option<Url>,
    /// The admin key, for --url
    #[arg(long, env = "DIO_ADMIN_KEY", value_name = "KEY", hide_env_values = true)]
    admin_key: Option<String>,
    #[command(flatten)]
    gateway: GatewayChoice,
}

/// No scheme is guessed, since `http` would send the admin key in the clear.
fn parse_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("write it as http://HOST:PORT or https://HOST:PORT")
}

impl AdminChoice {
    /// `path` is what follows `/admin/`, in which `{}` stands for `id`.
    pub(crate) fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        id: &str,
        body: Value,
    ) -> Result<T, Box<dyn Error>> {
        let path = path.replace("{}", &utf8_percent_encode(id, NON_ALPHANUMERIC).to_string());
        let (status, text): (u16, String) = match &self.url {
            Some(url) => self.over_http(url, method, &path, &body)?,
            None => self.gateway.find()?.ask(&ControlRequest::Admin(AdminCall {
                method: method.to_string(),
                path,
                body,
            }))?,
        };
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        let unexpected = || format!("status {status}, which is not from dio's admin API");
        match reply["error"]["message"].as_str() {
            Some(message) => Err(printable(message, 2000).into()),
            None => Ok(serde_json::from_value(reply)
                .ok()
                .filter(|_| status < 300)
                .ok_or_else(unexpected)?),
        }
    }

    fn over_http(
        &self,
        url: &Url,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<(u16, String), Box<dyn Error>> {
        let key = self.admin_key.as_ref().ok_or("--url needs DIO_ADMIN_KEY or --admin-key")?;
        let exchange = async {
            let client = web::client_for(url).timeout(PATIENCE).build()?;
            let request = client
                .request(method, format!("{}/admin/{path}", url.as_str().trim_end_matches('/')))
                .bearer_auth(key.trim());
            let reply = if body.is_null() { request } else { request.json(body) }.send().await?;
            Ok((reply.status().as_u16(), reply.text().await?))
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime
            .block_on(exchange)
            .map_err(|error| format!("no answer from --url: {}", web::describe(error)))?)
    }
}
