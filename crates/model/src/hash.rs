//! The hashes that stored formats depend on: XXH3 with its default seed.

pub use twox_hash::XxHash3_128 as RunningHash;

pub fn hash64(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}

pub fn hash128(bytes: &[u8]) -> u128 {
    RunningHash::oneshot(bytes)
}
