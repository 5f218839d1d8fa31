#include "predictor/calibration/builtin_text.h"

namespace hotrow {
namespace {

constexpr std::string_view passages[] = {
    "The Danube is the second-longest river in Europe, after the Volga. It rises in the Black Forest of Germany and "
    "runs about 2,850 kilometres to the Black Sea, passing through ten countries and four capitals: Vienna, "
    "Bratislava, Budapest and Belgrade. Its basin covers roughly 800,000 square kilometres. For four centuries the "
    "river marked the northern frontier of the Roman Empire, and the emperor Trajan had it bridged in 105 AD to "
    "supply his campaign in Dacia.\n\nNavigation was long hindered by rapids at the Iron Gates, a gorge between the "
    "Carpathian and Balkan mountains. The Treaty of Paris, which ended the Crimean War in 1856, set up an "
    "international commission to dredge the mouths, and a dam completed by Romania and Yugoslavia in 1972 finally "
    "drowned the rocks, together with the inhabited island of Ada Kaleh. Since September 1992 a canal of 171 km "
    "between Bamberg and Kelheim has let barges travel from Rotterdam to Constanta with grain, ore and fertiliser.\n\n"
    "Below Tulcea the stream divides into three branches. Their delta, listed by UNESCO in 1991, shelters more than "
    "300 species of birds, including the continent's largest colony of white pelicans. Beluga sturgeon once migrated "
    "as far as Bavaria, but poaching and the loss of spawning grounds have left them critically endangered.",

    R"(import csv
from collections import defaultdict
from dataclasses import dataclass
from datetime import date


@dataclass(frozen=True)
class Reading:
    station: str
    day: date
    rainfall_mm: float


def load(path, encoding="utf-8"):
    """Yield valid readings, skipping days when the gauge was offline."""
    with open(path, newline="", encoding=encoding) as handle:
        for number, row in enumerate(csv.DictReader(handle), start=2):
            if row["rain"] in ("", "NA"):
                continue
            try:
                yield Reading(row["id"].upper(), date.fromisoformat(row["date"]), float(row["rain"]))
            except ValueError as error:
                raise SystemExit(f"{path}:{number}: {error}") from None


def longest_drought(readings, threshold=0.2):
    best, current = {}, defaultdict(int)
    for item in sorted(readings, key=lambda r: (r.station, r.day)):
        # Dew alone can tip the bucket once.
        current[item.station] = current[item.station] + 1 if item.rainfall_mm <= threshold else 0
        best[item.station] = max(best.get(item.station, 0), current[item.station])
    return best


if __name__ == "__main__":
    for name, days in longest_drought(load("gauges.csv")).items():
        print(f"{name:<12}{days:4d} days")
)",

    "User: I'm painting a room that is 5 m by 4 m, with walls 2.5 m high. How much paint should I buy?\n"
    "Assistant: The perimeter is 2 * (5 + 4) = 18 m, so the walls cover 18 * 2.5 = 45 square metres. Take off about "
    "5 for a door and two windows, which leaves 40. Two coats make 80, and at 10 square metres a litre you need 8 "
    "litres.\nUser: Cans hold 2.5 litres and cost $27. I have a coupon for 15% off.\n"
    "Assistant: Three cans give only 7.5 litres, so get four. That is 4 * 27 = $108. The coupon saves $16.20, and you "
    "pay $91.80.\nUser: Thanks! There's a brown stain on the ceiling too. Can I just roll over it?\n"
    "Assistant: It would probably bleed through. Try this instead:\n1. Find the leak and make sure it has stopped.\n"
    "2. Scrape off loose flakes, then let the plaster dry.\n3. Seal the patch with a **shellac primer**, keeping a "
    "window open.\nUser: Quick check for my son's homework: what is 347 + 586, and is 91 prime?\n"
    "Assistant: 347 + 586 = 933. And no, 91 is not prime, because it equals 7 times 13.",

    "Wer im Herbst durch das Moseltal wandert, sieht die Winzer an steilen Schieferhängen arbeiten. Maschinen kommen "
    "dort kaum zum Einsatz, deshalb wird fast jede Traube von Hand gelesen. Weil die Sommer wärmer geworden sind, "
    "beginnt die Ernte heute etwa zwei Wochen früher als vor fünfzig Jahren.\n\n"
    "Le conseil municipal a décidé mardi de rouvrir l'ancienne bibliothèque, fermée depuis les inondations. Les "
    "travaux devraient durer dix-huit mois et coûter près de trois millions d'euros. Plusieurs habitants regrettent "
    "cependant qu'aucune salle ne soit prévue pour les enfants du quartier.\n\n"
    "Para preparar una buena sopa de lentejas no hace falta mucho dinero, sino paciencia. Primero se sofríen la "
    "cebolla, el ajo y una zanahoria; después se añade el pimentón, con cuidado de que no se queme. ¿Cuánto tiempo "
    "debe hervir? Mi abuela decía que cuarenta minutos bastan, aunque siempre sabe mejor al día siguiente.",

    "Cities rarely put a price on the most valuable land they own: the strip of asphalt along the kerb. A parked car "
    "occupies about twelve square metres and stands idle for most of its life, yet a resident's annual permit often "
    "costs less than a week's rent for a bedroom of the same size. Economists have complained about this for decades. "
    "Only recently, squeezed by falling tax receipts and a housing shortage, have mayors begun to listen.\n\n"
    "The reforms take two forms. One abolishes rules that force developers to build a garage under every apartment "
    "block, which can add $40,000 to the cost of a home. The other lets meter rates rise and fall with demand, so "
    "that a space or two stays free on each street. Supporters argue that drivers then stop circling, buses run on "
    "time and deliveries no longer block the cycle lane.\n\nShopkeepers are unconvinced. They fear that customers "
    "will defect to suburban malls, although surveys suggest that they overestimate how many arrive by car. A "
    "stronger objection concerns fairness: nurses on night shifts, plumbers with heavy tools and disabled people "
    "cannot simply take the tram. What, then, should a council do? The evidence favours starting small, publishing "
    "the results, and spending the revenue where it was collected. Voters who distrust an abstract promise of "
    "efficiency may feel differently about repaired pavements, brighter lamps and a row of young trees. Whether that "
    "goodwill survives the next election is another matter, and several ambitious schemes have been quietly dropped.",

    R"(#include <list>
#include <optional>
#include <unordered_map>

// Keeps the most recently used entries. Not safe to share between threads.
template <typename Key, typename Value>
class RecentCache {
 public:
  explicit RecentCache(std::size_t capacity) : capacity_(capacity) {}

  std::optional<Value> get(const Key& key) {
    auto it = index_.find(key);
    if (it == index_.end()) return std::nullopt;
    order_.splice(order_.begin(), order_, it->second);
    return it->second->second;
  }

 private:
  std::size_t capacity_;
  std::list<std::pair<Key, Value>> order_;
  std::unordered_map<Key, typename decltype(order_)::iterator> index_;
};

static uint32_t checksum(const unsigned char *data, size_t length) {
    uint32_t crc = 0xFFFFFFFFu;
    for (size_t i = 0; i < length; i++) {
        crc ^= data[i];
        for (int bit = 0; bit < 8; ++bit)
            crc = (crc >> 1) ^ ((crc & 1) ? 0xEDB88320u : 0);
    }
    return ~crc;
}
)",

    "The last ferry had already gone when she reached the harbour. She stood on the wet steps with her suitcase and "
    "watched its lantern shrink into the fog, too tired even to be angry. Behind her somebody coughed.\n\n"
    "\"You'll be wanting the island,\" said an old man, who was mending a net under the awning of the fish market. "
    "\"Nobody comes down here in November for the view.\"\n\n\"My brother keeps the school there. He hasn't answered "
    "my letters since August.\"\n\nHe considered this, bit through a length of twine, and nodded towards a green "
    "boat that looked hardly larger than a bathtub. She would have refused if there had been an inn, or if she had "
    "possessed more than four coins and half a loaf. Ten minutes later they were past the breakwater. The engine "
    "knocked; cold spray crept inside her collar; once a seal lifted its head beside them and sank again without a "
    "sound. She thought of the quarrel at their mother's funeral, and of all the clever, unforgivable things she had "
    "said about the piano.\n\n\"Is he ill?\" she asked at last. \"You would tell me, wouldn't you?\"\n\n"
    "\"Ill? No.\" The man seemed to be struggling with a smile. \"But I'd straighten that hat, if I were you. "
    "There's a wedding tomorrow, and he's been trying for three months to think how to invite you. Mind the rope, "
    "now.\"",

    "长江是中国最长的河流，发源于青藏高原，最后在上海附近流入东海。沿岸土地肥沃，\n"
    "自古以来就是重要的水稻产区。近年来，许多城市开始治理污染。\n\n"
    "Зимой в нашем городе темнеет рано. После работы люди спешат домой,\n"
    "а дети до самого ужина катаются на коньках. Вчера выпало столько снега,\n"
    "что автобусы остановились, и мне пришлось идти пешком через мост.\n\n"
    "駅の近くに小さなパン屋ができました。毎朝七時に開くので、会社へ行く前に\n"
    "よく立ち寄ります。一番人気があるのはカレーパンだそうです。",
};

}  // namespace

std::span<const std::string_view> calibration_passages() { return passages; }

}  // namespace hotrow
