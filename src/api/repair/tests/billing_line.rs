//! The billing line at the head of Claude Code's system prompt.

use super::*;

#[test]
fn the_billing_line_goes_and_the_text_after_it_stays() {
    for (system, left) in [
        (BILLING.to_owned(), Value::Null),
        (format!("{BILLING}\nYou code.\nWell."), "You code.\nWell.".into()),
        (format!("{BILLING}You code."), "You code.".into()),
        (format!("{BILLING} cch=1\nYou code."), "You code.".into()),
        ("x-anthropic-billing-header: some value\na".into(), "a".into()),
    ] {
        let body = with(hello(Api::Messages), json!({"system": system}));
        assert_eq!(sent(Api::Messages, &body, &needing(Need::NoBillingLine))["system"], left);
    }
    let quoted = json!({"messages": [said("user", BILLING)]});
    assert_eq!(
        sent(Api::Chat, &quoted, &needing(Need::NoBillingLine))["messages"],
        quoted["messages"]
    );
}
