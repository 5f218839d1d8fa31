#pragma once

#include "runtime/tokenizer/added_tokens.h"
#include "runtime/tokenizer/bpe.h"
#include "runtime/tokenizer/normalizer.h"
#include "runtime/tokenizer/piece_decoder.h"
#include "runtime/tokenizer/pre_tokenizer.h"

namespace hotrow {

// What a tokenizer does, whichever file format described it. Every id is in [0, token_id_limit).
struct Pipeline {
  std::vector<AddedToken> added_tokens;
  std::vector<Normalizer> normalizers;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe model;
  std::vector<Token> prefix, suffix;  // BOS, EOS and the like
  PieceDecoder decoder;
};

}  // namespace hotrow
