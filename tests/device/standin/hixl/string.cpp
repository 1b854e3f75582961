// The stand-in for libmetadef.
#include "interface.h"

namespace ge {

AscendString::AscendString(const char* text) : text_(std::make_shared<std::string>(text)) {}

// Backwards, so that a map which was ordered in any other way is noticed.
bool AscendString::operator<(const AscendString& other) const { return *text_ > *other.text_; }

const char* AscendString::GetString() const { return text_->c_str(); }

}  // namespace ge
