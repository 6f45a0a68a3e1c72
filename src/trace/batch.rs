//! What a gateway sends to `dio record`: a head, and then the requests that have ended.
//!
//! It is MessagePack: the head by name, and requests by position, since every one pays for it. A
//! recording goes on across an upgrade, so new fields go at the end, with defaults.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::TracedFleet;
use crate::model::{Block, ByteCount, Millis};

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct BatchHead {
    pub(crate) count: u32,
    /// Requests that were left out, as the recorder was too slow.
    pub(crate) missed: u64,
    /// The process takes no new connections. Another may have taken over.
    pub(crate) is_closing: bool,
    pub(crate) fleet: Option<TracedFleet>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Ended<'a> {
    /// In milliseconds since 1970.
    pub(crate) arrived: f64,
    pub(crate) model: &'a str,
    pub(crate) client: Option<&'a str>,
    pub(crate) backend: Option<&'a str>,
    pub(crate) outcome: &'a str,
    pub(crate) attempts: u32,
    pub(crate) is_batch: bool,
    pub(crate) stream: bool,
    pub(crate) tools: bool,
    pub(crate) has_reply: bool,
    pub(crate) mid_conversation: bool,
    pub(crate) is_estimated: bool,
    pub(crate) session: u64,
    pub(crate) max_tokens: Option<u64>,
    pub(crate) prompt_tokens: u64,
    pub(crate) cached_tokens: Option<u64>,
    pub(crate) output_tokens: u64,
    pub(crate) queued: Millis,
    pub(crate) first_token: Option<Millis>,
    pub(crate) total: Millis,
    pub(crate) bytes: ByteCount,
    pub(crate) blocks: Cow<'a, [Block]>,
}

#[derive(Default)]
pub(crate) struct TraceBatch {
    count: u32,
    missed: u64,
    requests: Vec<u8>,
}

impl TraceBatch {
    /// About a hundred thousand small requests.
    const MOST_BYTES: usize = 16 << 20;

    pub(crate) fn add(&mut self, request: &Ended<'_>) {
        let has_room = self.requests.len() < Self::MOST_BYTES;
        match has_room && rmp_serde::encode::write(&mut self.requests, request).is_ok() {
            true => self.count += 1,
            false => self.missed += 1,
        }
    }

    pub(crate) fn encode(self, is_closing: bool, fleet: Option<TracedFleet>) -> Vec<u8> {
        let head = BatchHead { count: self.count, missed: self.missed, is_closing, fleet };
        [rmp_serde::to_vec_named(&head).unwrap_or_default(), self.requests].concat()
    }

    pub(crate) fn is_closing(bytes: &[u8]) -> bool {
        rmp_serde::from_slice::<BatchHead>(bytes).is_ok_and(|head| head.is_closing)
    }

    pub(crate) fn decode(
        bytes: &[u8],
    ) -> Result<(BatchHead, Vec<Ended<'_>>), rmp_serde::decode::Error> {
        let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
        let head = BatchHead::deserialize(&mut input)?;
        let requests = (0..head.count).map(|_| Ended::deserialize(&mut input));
        let requests = requests.collect::<Result<_, _>>()?;
        Ok((head, requests))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::TracedReplica;

    #[test]
    fn a_fleet_arrives_whole_whichever_of_its_sizes_are_known() {
        for (host_tokens, restore_ms) in [(None, None), (Some(9), None), (None, Some(0.5))] {
            let replica = TracedReplica {
                host_tokens,
                restore_ms,
                fixed_ms: 5.0,
                ..TracedReplica::default()
            };
            let fleet = Some(TracedFleet { replicas: vec![replica], ..TracedFleet::default() });
            let bytes = TraceBatch::default().encode(false, fleet.clone());
            assert_eq!(TraceBatch::decode(&bytes).unwrap().0.fleet, fleet);
        }
    }

    #[test]
    fn a_batch_that_nobody_fetches_stops_growing_and_counts_the_rest() {
        let blocks = vec![Block { hash: u64::MAX, end: ByteCount(1) }; 1 << 16];
        let mut batch = TraceBatch::default();
        (0..30).for_each(|_| batch.add(&Ended { blocks: (&blocks).into(), ..Ended::default() }));
        let bytes = batch.encode(false, None);
        let (head, requests) = TraceBatch::decode(&bytes).unwrap();
        assert_eq!((requests.len(), head.missed), (24, 6));
        assert!(TraceBatch::decode(&bytes[..bytes.len() - 1]).is_err());
    }
}
