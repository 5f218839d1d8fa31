# Set-up that the other scripts share. Source it.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)

build_packages=(build-essential cmake ninja-build pkg-config ca-certificates libhwloc-dev libboost-program-options-dev
  nlohmann-json3-dev libfmt-dev libpcre2-dev libutf8proc-dev libcurl4-openssl-dev libssl-dev libxxhash-dev
  libzip-dev libzstd-dev libeigen3-dev libedit-dev)
test_packages=(doctest-dev libboost-context-dev python3-venv)
# Ubuntu has Chromium only as a snap. There the page's tests take Google Chrome if it is installed, or are skipped.
grep -qsi ubuntu /etc/os-release || test_packages+=(chromium)
# From version 22 on, clang-tidy skips system headers, which halves its time. Debian 12 has it.
tidy=clang-tidy
if grep -qs bookworm /etc/os-release; then tidy=clang-tidy-22; fi
lint_packages=(clang-format "$tidy")

fail() {
  printf 'error: %s\n  fix: %s\n' "$1" "$2" >&2
  exit 1
}

# Installs those of the Debian or Ubuntu packages that are missing. Elsewhere, CMake names what it cannot find.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local installed package missing=() as_root=()
  installed=$(dpkg-query --show --showformat='${Package} ${db:Status-Status}\n' "$@" 2>/dev/null || true)
  for package; do
    [[ $'\n'$installed == *$'\n'"$package installed"* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "packages are missing" "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  echo "installing ${missing[*]}" >&2
  # One broken third-party source fails the update, though the lists that matter are fresh.
  "${as_root[@]}" apt-get update -qq >&2 </dev/null || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" \
    >&2 </dev/null || fail "packages could not be installed" "as root, run: apt-get install ${missing[*]}"
}

# Builds in the folder $1, with a job for each CPU unless memory is short: a compiler can take a gigabyte.
build() {
  local jobs gigabytes
  jobs=$(nproc)
  gigabytes=$(awk '/^MemAvailable:/ { print int($2 / 1048576) }' /proc/meminfo)
  if ((gigabytes < jobs)); then jobs=$((gigabytes > 0 ? gigabytes : 1)); fi
  cmake --build "$root/$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}" "${@:2}"
}

# Sets `python` to an interpreter that has the packages in the requirements file $2. Its environment, named $1, is
# kept in the user's cache and shared by all checkouts.
use_python() {
  local environment=${XDG_CACHE_HOME:-$HOME/.cache}/hotrow/python-$1
  python=$environment/bin/python
  if "$python" -c '' 2>/dev/null && cmp -s "$2" "$environment/installed.txt"; then return 0; fi
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "$(python3 --version) is too old for the packages in $2" "put Python 3.11 or later first on PATH"
  echo "installing the packages in $2 into $environment" >&2
  "$python" -m pip --version >/dev/null 2>&1 || python3 -m venv --clear "$environment"
  "$python" -m pip install --quiet --no-compile --requirement "$2" >&2
  cp "$2" "$environment/installed.txt"
}
