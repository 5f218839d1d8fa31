# Finds or fetches NVIDIA's compiler. Source it after common.sh.

# Sets `nvcc` to CUDA 12.9's, which is kept in the user's cache and shared by all checkouts.
use_toolkit() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/hotrow/cuda-12.9
  nvcc=$folder/bin/hotrow-nvcc
  [[ ! -x $nvcc ]] || return 0
  [[ $folder != *[[:space:]]* ]] ||
    fail "nvcc cannot run from $folder, whose path has a space" "set XDG_CACHE_HOME to a folder without one"
  install_packages python3-venv
  use_python toolkit "$root/scripts/toolkit-requirements.txt"
  echo "installing NVIDIA's compiler, under its own licence, into $folder (a download of about 250 MB)" >&2
  "$python" "$root/scripts/fetch-toolkit" "$folder" ||
    fail "NVIDIA's compiler could not be fetched" "try again with a network, or install the CUDA Toolkit (12.8 or 12.9)"
  # It comes last, so that an interrupted fetch is taken up again.
  printf '#!/bin/sh\nexec "${0%%/*}/nvcc" -ccbin "${0%%/*}/x86_64-conda-linux-gnu-g++" "$@"\n' >"$nvcc"
  chmod +x "$nvcc"
}

# The generation of each card that the driver sees, such as 86.
card_generations() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } | sed -nE 's/^([0-9]+)\.([0-9])$/\1\2/p'
}

configured_nvcc() { sed -n 's/^HOTROW_NVCC:[A-Z]*=//p' "$root/build/CMakeCache.txt"; }

# Whether $1 is nvcc 12 or later, and knows the generations after it.
compiles_for() {
  local known generation
  [[ $("$1" --version 2>/dev/null) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 12)) || return 1
  known=$("$1" --list-gpu-code)
  for generation in "${@:2}"; do
    grep -qx "sm_$generation" <<<"$known" || return 1
  done
}

# Gives the configured build a compiler for those generations, unless it has one.
require_gpu_code() {
  ! compiles_for "$(configured_nvcc)" "$@" || return 0
  use_toolkit
  [[ $(configured_nvcc) == "$nvcc" ]] || cmake -S "$root" --preset release -DHOTROW_NVCC="$nvcc"
}

# The same for this machine's cards, if it has any and the user has not turned GPU code off.
cover_cards() {
  local generations
  mapfile -t generations < <(card_generations)
  ((${#generations[@]} > 0)) && [[ $(configured_nvcc) != OFF ]] || return 0
  require_gpu_code "${generations[@]}"
}
