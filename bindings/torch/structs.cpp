#include "structs.h"

#include <map>
#include <sstream>

namespace raygrid::binding {
namespace {

std::map<std::string, std::string>& descriptions() {
  static std::map<std::string, std::string> by_name;
  return by_name;
}

void struct_layout(Call& call) {
  const auto found = descriptions().find(call.text("name"));
  expect(found != descriptions().end(), "no struct is described under this name");
  call.result(found->second);
}
const Operator<struct_layout> kStructLayout("struct_layout(str name) -> str");

}  // namespace

// As JSON: the size, and for each member its name, dtype, offset and length.
void describe_struct(const char* name, size_t size, std::initializer_list<Member> members) {
  std::ostringstream json;
  json << '[' << size;
  for (const Member& member : members) {
    json << ",[\"" << member.name << "\",\"" << member.dtype << "\"," << member.offset << ','
         << member.length << ']';
  }
  descriptions()[name] = json.str() + ']';
}

}  // namespace raygrid::binding
