//! Size-tiered merging: the number of pieces stays logarithmic, and so does the work per item.

use itertools::Itertools;

/// Which of the pieces with these sizes to merge now: none until `fan_in` are of a like size.
pub fn worth_merging(sizes: &[u64], fan_in: usize) -> Vec<usize> {
    let tier = |index: usize| sizes[index].max(1).ilog(fan_in as u64);
    let counts = (0..sizes.len()).counts_by(tier);
    let full = counts.into_iter().filter(|&(_, count)| count >= fan_in).map(|(tier, _)| tier).max();
    // Smaller pieces come along for next to nothing.
    (0..sizes.len()).filter(|&index| full.is_some_and(|full| tier(index) <= full)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_stay_few_and_items_move_rarely() {
        let (mut sizes, mut moved) = (Vec::new(), 0);
        for _ in 0..10_000 {
            sizes.push(1);
            let merged: u64 =
                worth_merging(&sizes, 8).into_iter().rev().map(|index| sizes.remove(index)).sum();
            sizes.extend((merged > 0).then_some(merged));
            moved += merged;
            assert!(sizes.len() <= 36);
        }
        assert_eq!(sizes.iter().sum::<u64>(), 10_000);
        assert!(moved <= 4 * 10_000);
    }
}
