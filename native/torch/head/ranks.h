#pragma once

#include "head/step.h"

namespace flashloss::ops {

// Turns the chunk's summaries into those of its whole rows. Every rank of the vocabulary calls it.
void merge_over_ranks(const Head& head, const StepKind& kind, Chunk& chunk);

}  // namespace flashloss::ops
