# Completion for hotrow. Commands and flags come from its own help, so they cannot fall behind.
_hotrow() {
  local program=${1/#\~/$HOME} current=$2 previous=$3 words
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    words="--help --version $("$program" --help 2>/dev/null | awk '/^  [a-z]/ { print $1 }')"
  elif [[ $previous == --device ]]; then
    words="auto cpu cuda"
  elif [[ $previous == --isa ]]; then
    words="auto scalar avx2 avx512"
  elif [[ $previous == --gemm ]]; then
    words="auto own int8 fp8 fp16"
  elif [[ $previous =~ ^(-ct|--cache-type-)[kv]$ ]]; then
    words="f16 q8_0 q4_0"
  elif [[ $previous == --remove ]]; then
    # File names are data, so they do not go through compgen, which would expand them.
    local name
    compopt -o filenames 2>/dev/null
    while read -r _ _ _ name; do
      [[ $name == "$current"* ]] && COMPREPLY+=("$name")
    done < <("$program" models 2>/dev/null)
    return 0
  elif [[ $current == -* ]]; then
    words=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -nE 's/^  (-. \[ )?(--[a-z0-9-]+).*/\2/p')
  else
    return 0 # a file name
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -o default -F _hotrow hotrow
