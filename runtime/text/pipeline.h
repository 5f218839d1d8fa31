#pragma once

#include "runtime/text/added_tokens.h"
#include "runtime/text/bpe.h"
#include "runtime/text/normalizer.h"
#include "runtime/text/piece_decoder.h"
#include "runtime/text/pre_tokenizer.h"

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
