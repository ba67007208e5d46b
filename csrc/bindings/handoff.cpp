// The hand-off between a GPU's stream and the CPU experts. kernels/gpu/handoff.py is the only caller.
#include "runtime/handoff.h"

#include "bindings/arrays.h"

using namespace pybind11::literals;

namespace kt {
namespace {

template <class T>
T* writable_data(Array<T>& array) {
  aligned_data(array);
  return array.mutable_data();
}

void check_rows(const py::array& array, int64_t rows, int64_t width) {
  check_equal("the number of dimensions of a buffer", array.ndim(), 2);
  check_equal("a buffer's number of rows", array.shape(0), rows);
  check_equal("a buffer's width", array.shape(1), width);
}

std::shared_ptr<Mailbox> make_mailbox(const Cpu& cpu, const Array<int32_t>& header, const Array<uint16_t>& hidden,
                                      const Array<int32_t>& ids, const Array<float>& weights, Array<float> result) {
  check_equal("the size of the header", header.nbytes(), sizeof(JobHeader));
  const int64_t max_tokens = hidden.shape(0), hidden_size = hidden.shape(1), top_k = ids.shape(1);
  check(max_tokens > 0 && hidden_size > 0 && top_k > 0, "a mailbox cannot be empty");
  check_rows(hidden, max_tokens, hidden_size);
  check_rows(ids, max_tokens, top_k);
  check_rows(weights, max_tokens, top_k);
  check_rows(result, max_tokens, hidden_size);
  return std::make_shared<Mailbox>(cpu, MailboxBuffers{reinterpret_cast<const JobHeader*>(aligned_data(header)),
                                                       aligned_data(hidden), aligned_data(ids), aligned_data(weights),
                                                       writable_data(result), max_tokens, hidden_size, top_k});
}

Flag& as_flag(Array<int32_t>& word) {
  static_assert(sizeof(Flag) == sizeof(int32_t) && Flag::is_always_lock_free);
  check_equal("the size of a flag", word.size(), 1);
  return *reinterpret_cast<Flag*>(writable_data(word));
}

struct DeleteUnlessInherited {
  void operator()(Handoff* handoff) const {
    if (!handoff->is_inherited()) delete handoff;
  }
};

using HandoffPointer = std::unique_ptr<Handoff, DeleteUnlessInherited>;

HandoffPointer make_handoff(std::shared_ptr<Mailbox> mailbox, Array<int32_t> request, Array<int32_t> done,
                            std::string_view signalling, const std::string& driver_library) {
  check(signalling == "flags" || signalling == "callbacks", "the signalling must be flags or callbacks");
  return HandoffPointer(new Handoff(std::move(mailbox), as_flag(request), as_flag(done),
                                    signalling == "flags" ? Signalling::kFlags : Signalling::kCallbacks,
                                    driver_library));
}

}  // namespace

// Calls that enqueue release the GIL, because they block when the stream's queue is full.
void bind_handoff(py::module_& module) {
  using py::keep_alive;
  py::class_<Mailbox, std::shared_ptr<Mailbox>>(module, "Mailbox")
      .def(py::init(&make_mailbox), "cpu"_a, "header"_a.noconvert(), "hidden"_a.noconvert(), "ids"_a.noconvert(),
           "weights"_a.noconvert(), "result"_a.noconvert(), keep_alive<1, 3>(), keep_alive<1, 4>(), keep_alive<1, 5>(),
           keep_alive<1, 6>(), keep_alive<1, 7>())
      .def("add_layer",
           [](Mailbox& mailbox, std::shared_ptr<ExpertsBackend> experts) { return mailbox.add_layer(experts); })
      .def("forget_deferred", &Mailbox::forget_deferred)
      .def("answer", [](Mailbox& mailbox) {
        without_gil([&] {
          mailbox.answer();
          mailbox.compute_deferred();
        });
      });

  py::class_<Handoff, HandoffPointer>(module, "Handoff")
      .def(py::init(&make_handoff), "mailbox"_a.none(false), "request"_a.noconvert(), "done"_a.noconvert(),
           "signalling"_a, "driver_library"_a, keep_alive<1, 2>(), keep_alive<1, 3>(), keep_alive<1, 4>())
      .def("enqueue_request", [](const Handoff& handoff,
                                 uintptr_t stream) { without_gil([&] { handoff.enqueue_request(Stream{stream}); }); })
      .def("enqueue_wait",
           [](const Handoff& handoff, uintptr_t stream) { without_gil([&] { handoff.enqueue_wait(Stream{stream}); }); })
      .def("expect", [](Handoff& handoff, uint32_t jobs, uintptr_t stream) { handoff.expect(jobs, Stream{stream}); })
      .def("abandon", &Handoff::abandon)
      .def("finish", [](Handoff& handoff) { without_gil([&] { handoff.finish(); }); });
}

}  // namespace kt
