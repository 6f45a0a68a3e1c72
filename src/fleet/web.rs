//! Calls to services that are no backends: hooks, an issuer of tokens, a webhook.

use std::error::Error;

use reqwest::ClientBuilder;
use url::Url;

/// It follows no redirect. Only TLS goes through a proxy that the environment names.
pub(crate) fn client_for(url: &Url) -> ClientBuilder {
    let _ = crate::config::crypto().install_default();
    let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    // It must work on a machine with no CA certificates.
    if url.scheme() == "http" { client.no_proxy().tls_certs_only([]) } else { client }
}

/// Without the URL, which may be a secret.
pub(crate) fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
    crate::config::plain_tls_error(&causes.last().map(ToString::to_string).unwrap_or_default())
        .into()
}
