"""The words of the generated sentences. Each verb comes with an object that suits it."""


def _pairs(text: str) -> list[tuple[str, str]]:
    words = text.split()
    return list(zip(words[::2], words[1::2], strict=True))


# Verbs whose past is the same as their base form (cut, read) are left out, since a plural subject would hide the tense.
VERBS = _pairs("""
    accept offer   admire painting  answer question  approve plan   arrange meeting  attack castle  avoid problem
    bake cake      block road       boil egg         borrow book    brush coat       call number    cancel trip
    carry box      change rule      chase dog        check ticket   clean room       climb wall     close door
    collect stamp  complete form    cook meal        copy letter    count coin       cover table    create design
    cross bridge   damage car       deliver package  describe scene design house     destroy tower  discover cave
    discuss idea   drop glass       edit article     empty bag      enjoy movie      enter building examine sample
    explain result fill bottle      finish job       fix engine     fold shirt       follow path    grab rope
    guard gate     ignore warning   improve system   kick ball      launch rocket    lift stone     load truck
    lock window    measure field    move chair       need tool      notice mistake   open drawer    order pizza
    pack suitcase  paint fence      park van         pick apple     plant tree       play song      prepare report
    print page     protect village  pull cart        push button    raise flag       receive gift   record speech
    reject proposal remove label    repair roof      replace lamp   review contract  save file      share secret
    sign document  solve puzzle     study map        test machine   touch screen     use computer   visit museum
    wash plate     watch game       wrap present

    begin lesson   bend pipe        bite sandwich    blow whistle   break vase       bring basket   build boat
    buy jacket     catch train      choose color     dig hole       draw picture     drive bus      eat cookie
    feed horse     find key         fly plane        forget name    freeze pie       give lecture   hear sound
    hide note      hold cup         keep receipt     know answer    lead team        leave message  lose wallet
    make decision  ride bicycle     ring bell        see bird       sell ticket      send email     shake blanket
    shoot arrow    sing anthem      spin wheel       steal ring     sweep floor      take photo     teach class
    tear envelope  tell story       throw stick      understand sentence wear hat    win prize      write poem

    annotate diagram  barricade entrance  calibrate sensor  chisel statue    classify insect  crumple napkin
    decipher code     disinfect needle    dismantle tent    embroider pillow engrave medal    garnish dish
    inflate balloon   laminate card       lubricate chain   marinate steak   memorize script  mend sock
    misplace glove    moisten towel       photocopy form    pickle onion     puncture tire    refurbish cabin
    sanitize counter  scribble address    sharpen pencil    sterilize jar    tabulate score   transcribe interview
    unbuckle belt     unclog drain        unfasten strap    untangle cable   unwrap parcel    varnish desk
    whisk sauce       whittle spoon
""")
# Only the few-shot examples use these.
EXAMPLE_VERBS = _pairs("inspect kitchen  grow flower  post notice  meet guest")
EXAMPLE_SUBJECTS = ("cook", "guide", "clerk", "host")
EXAMPLE_PERSON_VERBS = ("greet", "warn", "pay", "tease")
# Verbs that one person does to another, so that either voice makes sense.
PERSON_VERBS = """
    accuse admire advise arrest attack avoid beat bite blame bother call carry catch challenge chase cheat comfort
    criticize defend describe drag examine feed film follow grab guard help hire hug hunt ignore insult interview
    invite judge kick kill kiss lift mock praise protect pull punch punish push question recruit rescue rob scare
    search serve shoot stop support teach test thank threaten touch train treat visit watch
""".split()  # noqa: SIM905
SUBJECTS = """
    nurse pilot teacher farmer doctor student artist lawyer soldier driver worker writer
    officer manager neighbor engineer boy girl woman child singer player sailor scientist
""".split()  # noqa: SIM905
