//! Settings that are one of a few words.

use super::BadValue;
use super::node::Node;
use super::reader::Reader;
use super::value::{Value, parsed};

macro_rules! choices {
    ($($name:ident { $($variant:ident = $text:literal),* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) enum $name { $($variant),* }

        impl $name {
            pub(crate) const fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }

            pub(crate) fn parse(text: &str) -> Result<Self, BadValue> {
                match text.to_ascii_lowercase().replace('-', "_").as_str() {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(BadValue::NotChoice(text.into(), Self::CHOICES)),
                }
            }
        }

        impl Value for $name {
            const HINT: &'static str = "NAME";
            const CHOICES: &'static [&'static str] = &[$($text),*];

            fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
                parsed(node, reader, Self::parse)
            }

            fn show(&self) -> serde_json::Value {
                self.name().into()
            }
        }
    )*};
}

choices! {
    StrategyName { Phased = "phased", Nlms = "nlms", Rls = "rls", Ewma = "ewma", Static = "static",
        RoundRobin = "round_robin", LeastLoaded = "least_loaded", Sticky = "sticky", Hash = "hash", IpHash = "ip_hash" }
    NlmsMode { Dual = "dual", Single = "single" }
    Ablation { Full = "full", NoQueue = "no_queue", NoVram = "no_vram", NoVramHard = "no_vram_hard",
        NoTier = "no_tier", NoCache = "no_cache", NoDual = "no_dual" }
    AdmissionMode { Empirical = "empirical", Strict = "strict", RankOnly = "rank_only", Absolute = "absolute" }
    SloTarget { FirstToken = "first_token", Total = "total" }
    Overflow { Clamp = "clamp", Reject = "reject" }
    UnknownModel { Reject = "reject", Forward = "forward" }
    LogFormat { Text = "text", Json = "json" }
    Priority { Interactive = "interactive", Batch = "batch" }
    Discover { Dns = "dns", Service = "service", InferencePool = "inference_pool" }
    PoolKind { Auto = "auto", Engines = "engines", Plain = "plain" }
    PlainMethod { RoundRobin = "round_robin", LeastLoaded = "least_loaded", Sticky = "sticky", Hash = "hash",
        IpHash = "ip_hash", Random = "random" }
    Period { Day = "day", Week = "week", Month = "month" }
    Satisfy { All = "all", Any = "any" }
    Tier { Small = "small", Large = "large" }
    ApiStyle { OpenAi = "openai", TgiGenerate = "tgi_generate" }
}
