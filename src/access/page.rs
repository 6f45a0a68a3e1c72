//! An error page that takes the place of one request's refusal.

use bytes::Bytes;
use http::{Response, StatusCode};

use super::gate::redirect;
use super::walk::Way;
use crate::config::PageStatus;

pub(crate) struct ErrorPageTarget {
    /// A path, a location's `@name` or a URL.
    pub(crate) target: String,
    pub(super) status: PageStatus,
    pub(super) refusal: StatusCode,
}

impl ErrorPageTarget {
    /// `None` if the target is on the site.
    pub(crate) fn redirect(&self) -> Option<Response<Bytes>> {
        let status = match self.status {
            PageStatus::Fixed(status) if status.is_redirection() => status,
            _ => StatusCode::FOUND,
        };
        (!self.target.starts_with(['/', '@'])).then(|| redirect(status, &self.target))
    }

    pub(crate) fn way(&self) -> Way {
        if self.target.starts_with('@') && self.status == PageStatus::OfPage {
            Way::Onwards
        } else {
            Way::ToPage
        }
    }

    /// Gives the page its status. A redirect would be none without its own.
    pub(crate) fn finish(&self, mut page: Response<Bytes>) -> Response<Bytes> {
        *page.status_mut() = match self.status {
            PageStatus::OfRefusal if !page.status().is_redirection() => self.refusal,
            PageStatus::Fixed(status) if !page.status().is_redirection() => status,
            _ => page.status(),
        };
        page
    }
}
