//! A study as one HTML file that needs nothing else. It draws with the dashboard's charts.

use serde_json::json;

use super::study::Study;
use super::text::COLUMNS;
use crate::admin::dashboard::{CHART_MODULES, STYLE, joined};

pub(crate) fn page(study: &Study) -> String {
    let rows = study
        .rows()
        .into_iter()
        .map(|(cells, figures)| json!({"cells": cells, "figures": figures}));
    let data = json!({
        "opening": study.opening(),
        "findings": study.findings(),
        "isTrusted": study.doubts.is_empty(),
        "notes": study.notes,
        "columns": COLUMNS,
        "rows": Vec::from_iter(rows),
        "engines": study.engines,
        "started": study.started,
        "spanMs": study.span_ms,
    });
    let script = joined(CHART_MODULES.into_iter().chain([include_str!("report.js")]));
    // The data goes in last, so that no name in it is taken for a placeholder.
    include_str!("report.html")
        .replace("STYLE", STYLE)
        .replace("SCRIPT", &script)
        .replace("STUDY_DATA", &data.to_string().replace('<', "\\u003c"))
}
