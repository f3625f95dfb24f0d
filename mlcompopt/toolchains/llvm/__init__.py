"""Stock clang and lld: finding them, answering their inliner, and replaying a link."""
