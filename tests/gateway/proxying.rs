//! Requests and replies pass through unharmed.

use crate::support::*;

#[tokio::test]
async fn answers_json_and_streams_with_the_engines_text() {
    let [a, b] = mocks(Config::instant());
    let dio = Dio::start(&[&a, &b], &[]).await;
    for request in [chat("Hello"), streamed("Hello", 50)] {
        let reply = dio.chat(&request).await;
        assert!(reply.answers(&request), "{reply:?}");
        assert_eq!(reply.backend(), reply.header("x-mock-name"));
        assert_eq!(
            (reply.header("x-dio-budget-ms"), reply.header("x-request-id").len()),
            ("5000", 32)
        );
        assert!(reply.header("x-dio-predicted-ms").parse::<f64>().is_ok());
    }
}
