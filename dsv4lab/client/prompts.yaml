# The words of needle prompts. The miniature is trained on them, and stored runs rely on them:
# changing one means training the miniature again.

keys: >-
  ACORN AMBER ANCHOR BADGER BEACON CEDAR COBALT COMET CORAL DELTA EAGLE EMBER FALCON FERN FROST
  GLACIER HARBOR HAZEL IVORY JADE KITE LEMON LOTUS MAPLE MARBLE MEADOW NOVA OCEAN OLIVE ORBIT
  PEARL PINE QUARTZ RAVEN RIVER SILVER SOLAR TIGER VELVET WILLOW
places:
  en: [garden, library, kitchen, tower]
  zh: [花园, 书房, 厨房, 塔楼]
headings:
  en: "Notes {}:"
  zh: "笔记 {}："

# The needle, the question, and the start of the answer for a model that only continues text.
# Without the opening quote a small model describes a passkey instead of giving it.
tasks:
  en:
    single:
      - ' The secret retrieval key is "{key}".'
      - 'What is the secret retrieval key?'
      - 'Answer: The secret retrieval key is "'
    multi_key:
      - ' The secret retrieval key for the {place} is "{key}".'
      - 'What is the secret retrieval key for the {place}? Give that key only.'
      - 'Answer: The secret retrieval key for the {place} is "'
    multi_value:
      - ' One of the secret retrieval keys is "{key}".'
      - 'What are all three secret retrieval keys?'
      - 'Answer: The three secret retrieval keys are "'
  zh:
    single:
      - ' 秘密检索口令是 "{key}"。'
      - '秘密检索口令是什么？'
      - '回答：秘密检索口令是 "'
    multi_key:
      - ' {place}的秘密检索口令是 "{key}"。'
      - '{place}的秘密检索口令是什么？只回答这一个。'
      - '回答：{place}的秘密检索口令是 "'
    multi_value:
      - ' 其中一个秘密检索口令是 "{key}"。'
      - '三个秘密检索口令分别是什么？'
      - '回答：三个秘密检索口令分别是 "'

# What a prompt of the load test ends with. The miniature is not trained on these.
load_asks:
  - Write a long story that continues these notes.
  - Describe the place in these notes at length, as a travel guide would.
  - Write a long letter to a friend about these events.
  - Explain in detail what a day here might look like.

# A sentence takes one phrase from each column.
filler:
  en:
    - form: " {}"
      phrases: >-
        Today / Yesterday / Later / Once / At dawn / By noon / In spring / Last week /
        That night / On Monday / In winter / Meanwhile / After lunch / Soon / At dusk /
        In autumn / Eventually / On Friday / Before dinner / Last year
    - form: " {}"
      phrases: >-
        the baker / a sailor / our teacher / the farmer / my cousin / a painter / the doctor /
        her brother / the driver / a student / his aunt / the mayor / a tailor / the cook /
        two friends / the children / a visitor / the judge / some workers / the nurse / a writer
        / the twins / our guide / the miller
    - form: " {}"
      phrases: >-
        painted / carried / repaired / bought / cleaned / sold / measured / borrowed / moved /
        admired / dropped / wrapped / sketched / lifted / ordered / returned / polished /
        noticed / packed / delivered
    - form: " {}"
      phrases: >-
        a ladder / the old chair / three baskets / a lamp / the mirror / some plates /
        a wooden box / the carpet / a bicycle / the clock / four barrels / a kettle /
        the curtains / a violin / the bench / several books / a blue vase / the cart / a drum /
        the tent / five candles / a saddle / the desk / a small boat
    - form: " {}."
      phrases: >-
        in town / at home / near the bridge / upstairs / outside / with care / in a hurry /
        by the lake / at the market / for a friend / again / in the rain / at school /
        behind the barn / without help / on the hill / downstairs / at the station / in silence
        / by the road
  zh:
    - form: " {}"
      phrases: >-
        清晨 / 昨天 / 后来 / 中午 / 开春时 / 上个星期 / 那天夜里 / 入冬后 / 午饭后 / 不久
        / 傍晚 / 去年秋天 / 周末 / 节日前 / 天黑前 / 月初
    - form: "，{}"
      phrases: >-
        木匠修好了门 / 老师搬来了书 / 船夫补好了网 / 表哥买了一盏灯 / 厨师洗净了碗 / 邻居借走了梯子
        / 画家画了一座桥 / 司机运来了木箱 / 学生擦亮了窗 / 姑姑晒了被子 / 农夫收了稻子 / 裁缝量了布
        / 孩子们放起了风筝 / 医生骑车出了门 / 客人泡了一壶茶 / 工人铺好了路 / 向导搭起了帐篷 /
        店主换了招牌 / 爷爷浇了花 / 邮递员送来了包裹
    - form: "，{}。"
      phrases: >-
        河面起了雾 / 街上很安静 / 远处传来钟声 / 天下起了小雨 / 院里落满了叶 / 集市十分热闹 /
        风渐渐停了 / 山上还有积雪 / 大家都很高兴 / 屋里飘着饭香 / 湖边停着小船 / 云慢慢散开 /
        车站挤满了人 / 田里一片金黄 / 树上有鸟在叫 / 炉火烧得正旺
