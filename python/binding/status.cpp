#include "status.hpp"

#include <array>

#include "module.hpp"

namespace binding {
namespace {

struct StatusObject {
  PyObject head;
  wpl_completion completion;
};

PyTypeObject* status_type = nullptr;

const wpl_completion& completion_of(PyObject* self) {
  return reinterpret_cast<StatusObject*>(self)->completion;
}

PyObject* get_nbytes(PyObject* self, void* /*closure*/) {
  return PyLong_FromUnsignedLongLong(completion_of(self).bytes);
}

PyObject* get_source(PyObject* self, void* /*closure*/) {
  return PyLong_FromLong(completion_of(self).peer);
}

PyObject* get_tag(PyObject* self, void* /*closure*/) {
  const std::uint64_t tag = completion_of(self).tag;
  return tag == WPL_ANY_TAG ? PyLong_FromLong(kAnyTag) : PyLong_FromUnsignedLongLong(tag);
}

PyObject* get_path(PyObject* self, void* /*closure*/) {
  return PyUnicode_FromString(completion_of(self).path);
}

PyObject* describe_status(PyObject* self) {
  const wpl_completion& completion = completion_of(self);
  const nb::object tag = nb::steal(get_tag(self, nullptr));
  return tag.is_valid() ? PyUnicode_FromFormat("Status(nbytes=%zu, source=%d, tag=%S, path='%s')",
                                               static_cast<std::size_t>(completion.bytes),
                                               completion.peer, tag.ptr(), completion.path)
                        : nullptr;
}

}  // namespace

PyObject* make_status(const Status& status) noexcept {
  StatusObject* const made = PyObject_New(StatusObject, status_type);
  if (made != nullptr) {
    made->completion = status.completion;
  }
  return reinterpret_cast<PyObject*>(made);
}

void bind_status(nb::module_& module) {
  static std::array<PyGetSetDef, 5> members{{
      {"nbytes", get_nbytes, nullptr, "How many bytes were sent or received."},
      {"source", get_source, nullptr, "The rank that sent the message."},
      {"tag", get_tag, nullptr, "The message's tag."},
      {"path", get_path, nullptr,
       "How the bytes went, such as 'shm/inline'. It is empty for a send that ended at once."},
  }};
  std::array<PyType_Slot, 4> slots{{{Py_tp_doc, const_cast<char*>("How an operation ended.")},
                                    {Py_tp_getset, members.data()},
                                    {Py_tp_repr, reinterpret_cast<void*>(describe_status)}}};
  PyType_Spec spec{"warpline.Status", sizeof(StatusObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  PyObject* const type = PyType_FromSpec(&spec);
  if (type == nullptr) {
    throw nb::python_error();
  }
  status_type = reinterpret_cast<PyTypeObject*>(type);
  module.attr("Status") = nb::handle(type);
}

}  // namespace binding
