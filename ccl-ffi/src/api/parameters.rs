//! The calls that read settings.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io::Write;
use std::sync::{Mutex, OnceLock};

use ccl::{Parameter, Settings};

use crate::boundary::{enter, export, export_twice};
use crate::pointers::{In, Out};
use crate::status::{Failure, Result, lock};

/// `ncclParamHandle_t`: the address of an entry of [`keys`], which is only ever compared.
type Bound = usize;

/// The address of a C string that lasts as long as the process.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(usize);

macro_rules! typed_getters {
    ($($name:ident: $number:ty),*) => {
        export! {
            twice
            $(fn $name(bound: Bound, out: Out<$number>) {
                out.slot("out")?.set(number(name_of(bound)?)?);
                Ok(())
            })*
        }
    };
}

typed_getters! {
    ncclParamGetI8: i8, ncclParamGetI16: i16, ncclParamGetI32: i32, ncclParamGetI64: i64,
    ncclParamGetU8: u8, ncclParamGetU16: u16, ncclParamGetU32: u32, ncclParamGetU64: u64
}

export! {
    twice

    fn ncclParamBind(out: Out<Bound>, key: In<c_char>) {
        out.slot("out")?.set(std::ptr::from_ref(find(key)?).addr());
        Ok(())
    }

    fn ncclParamGetStr(bound: Bound, out: Out<Text>) {
        out.slot("out")?.set(keep(&value(name_of(bound)?)?.to_string()));
        Ok(())
    }

    fn ncclParamGet(bound: Bound, out: Out<u8>, room: c_int, len: Out<c_int>) {
        let (name, len) = (name_of(bound)?, len.slot("len")?);
        len.set(0);
        let bytes = match value(name)? {
            Parameter::Number(number) => number.to_ne_bytes().into(),
            Parameter::Text(text) => [text.as_bytes(), &[0]].concat(),
        };
        if !usize::try_from(room).is_ok_and(|room| room >= bytes.len()) {
            let problem = format_args!("{name} does not fit in {room} bytes");
            return Err(Failure::argument(problem, format_args!("give it {}", bytes.len())));
        }
        out.slots("out", bytes.len())?.iter().zip(&bytes).for_each(|(slot, &byte)| slot.set(byte));
        len.set(bytes.len() as c_int);
        Ok(())
    }

    fn ncclParamGetParameter(key: In<c_char>, out: Out<Text>, len: Out<c_int>) {
        let (out, len) = (out.slot("value")?, len.slot("valueLen")?);
        out.set(Text(0));
        len.set(0);
        let text = value(find(key)?)?.to_string();
        out.set(keep(&text));
        len.set(text.len() as c_int);
        Ok(())
    }

    fn ncclParamGetAllParameterKeys(out: Out<*const Text>, len: Out<c_int>) {
        static TABLE: OnceLock<Vec<Text>> = OnceLock::new();
        let (out, len, keys) = (out.slot("table")?, len.slot("tableLen")?, keys()?);
        out.set(TABLE.get_or_init(|| keys.iter().map(|key| keep(key)).collect()).as_ptr());
        len.set(keys.len() as c_int);
        Ok(())
    }
}

export_twice! {
    fn ncclParamDumpAll() -> () {
        enter("ncclParamDumpAll", || {
            let text = match Settings::parameters() {
                Ok(all) => all.iter().map(|(name, value)| format!("{name}={value}\n")).collect(),
                Err(error) => format!("{error}\n"),
            };
            // The call has no result through which to report a closed output.
            _ = std::io::stdout().write_all(text.as_bytes());
            Ok(())
        });
    }
}

fn keys() -> Result<&'static [String]> {
    static KEYS: OnceLock<Vec<String>> = OnceLock::new();
    let known = KEYS.get().is_none().then(Settings::parameters).transpose()?;
    Ok(KEYS.get_or_init(|| known.unwrap_or_default().into_keys().collect()))
}

fn find(key: In<c_char>) -> Result<&'static String> {
    let key = key.text().ok_or_else(|| Failure::argument("`key` is NULL", "pass a name"))?;
    keys()?.iter().find(|name| name.eq_ignore_ascii_case(key.trim())).ok_or_else(|| {
        let problem = format_args!("ccl follows no variable \"{key:.100}\"");
        Failure::argument(problem, "pass one that ncclParamGetAllParameterKeys lists")
    })
}

fn name_of(bound: Bound) -> Result<&'static String> {
    let name = keys()?.iter().find(|&name| std::ptr::from_ref(name).addr() == bound);
    name.ok_or_else(|| {
        Failure::argument("the handle is no parameter's", "get one from ncclParamBind")
    })
}

fn value(name: &str) -> Result<Parameter> {
    Ok(Settings::parameters()?.remove(name).expect("the variables that ccl follows never change"))
}

fn number<T: TryFrom<i64>>(name: &str) -> Result<T> {
    let text = value(name)?.to_string();
    let number: i64 = text.parse().map_err(|_| {
        let problem = format_args!("{name} is \"{text:.100}\", which is no whole number");
        Failure::argument(problem, "read it with ncclParamGetStr")
    })?;
    T::try_from(number).map_err(|_| {
        let problem = format_args!("{name} is {number}, which this type cannot hold");
        Failure::argument(problem, "read it with ncclParamGetI64")
    })
}

/// Each text is kept once, so asking again takes no more memory.
fn keep(text: &str) -> Text {
    static KEPT: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    let mut kept = lock(&KEPT);
    let known = kept.get(text.as_c_str()).copied();
    let text = known.unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
    kept.insert(text);
    Text(text.as_ptr().expose_provenance())
}
