#include "proxy/notes.h"

#include <cstring>

namespace elastic {

void NoteSender::send(const Note& note) {
  Entry& entry = entries_.emplace_back();
  entry.note = note;
  entry.payload.data = reinterpret_cast<const std::byte*>(&entry.note);
  entry.outgoing = {flow_.header(sizeof note), &entry.payload, flow_.link};
  flow_.link->send(entry.outgoing);
}

uint64_t NoteSender::completed() {
  for (; !entries_.empty() && !entries_.front().payload.holders; ++completed_) entries_.pop_front();
  return completed_;
}

void NoteReceiver::expect(bool is_optional) {
  Entry& entry = entries_.emplace_back();
  entry.incoming.expected = flow_.header(sizeof entry.note);
  entry.incoming.is_optional = is_optional;
  entry.incoming.link = flow_.link;
  entry.incoming.destination = reinterpret_cast<std::byte*>(&entry.note);
  flow_.link->expect(entry.incoming);
}

std::optional<Note> NoteReceiver::take() {
  if (entries_.empty() || !entries_.front().incoming.arrived) return std::nullopt;
  Note note;
  std::memcpy(&note, entries_.front().incoming.data, sizeof note);
  // A note fits in a cell of shared memory, which stays sound whatever becomes of its sender.
  flow_.link->release(entries_.front().incoming);
  entries_.pop_front();
  return note;
}

}  // namespace elastic
