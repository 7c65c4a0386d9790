// Keeps an upload right, or makes it fail, when its caller refills the source too early.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "base/operation.h"

namespace asyncuda {

constexpr Status kSourceChanged{kInvalidValue, "the source"};

// Gives a small upload its own copy of its sources, and takes a sample of a big one's.
void read_sources(Step& step);
inline bool needs_sources(const Step& step) {
  return step.kind == StepKind::kUpload && (step.kept.empty() || !step.sampled.empty());
}
// Whether the sample no longer matches.
bool sources_changed(const Step& step);

// The host bytes that unfinished downloads will write. An upload of those must not read them early.
class HostWrites {
 public:
  void add(const Operation& op);
  void remove(Id id);
  bool meets(const Step& upload) const;

 private:
  using Spans = std::multimap<Address, Address>;

  Spans spans_;
  std::unordered_multimap<Id, Spans::iterator> by_operation_;
  Address longest_ = 0;
};

}  // namespace asyncuda
