//! An error page that takes the place of one request's refusal.

use bytes::Bytes;
use http::{Response, StatusCode};

use super::evaluation::Evaluation;
use super::gate::{GateDecision, redirect};
use super::verdict::SiteVerdict;
use super::walk::Way;
use crate::config::{PageStatus, Site, Variables};

pub(crate) struct ErrorPageTarget {
    /// A path, a location's `@name` or a URL.
    pub(crate) target: String,
    status: PageStatus,
    refusal: StatusCode,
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

impl SiteVerdict {
    /// As in nginx, a fixed reply with a text of its own needs none.
    pub(crate) fn page_for(
        &self,
        decision: &GateDecision,
        site: &Site,
        request: &Variables<'_>,
    ) -> Option<ErrorPageTarget> {
        let GateDecision::Refuse(problem) = decision else { return None };
        let page = self.error_pages.as_ref()?.get(problem.status).filter(|_| self.is_by_site)?;
        let target =
            Evaluation::new(request, &site.variables, self.values.clone()).render(&page.to);
        // Which location answers is the file's to say, and not a request's.
        let is_chosen = target.starts_with('@') && page.to.as_text().is_none();
        let refusal = StatusCode::from_u16(problem.status)
            .ok()
            .filter(|_| !target.is_empty() && !is_chosen)?;
        Some(ErrorPageTarget { target, status: page.status, refusal })
    }
}
