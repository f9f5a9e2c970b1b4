//! Carries an event of a kind from a later release through unchanged.

use minicbor::decode::Error as DecodeError;
use minicbor::encode::{Error as EncodeError, Write};
use minicbor::{Decode, Decoder, Encode, Encoder};

use super::Event;

/// An event of any kind, known or not.
#[derive(Decode)]
#[cbor(transparent)]
pub struct AnyEvent(#[cbor(decode_with = "decode")] pub Event);

pub fn decode<C>(input: &mut Decoder<'_>, context: &mut C) -> Result<Event, DecodeError> {
    let (start, mut probe) = (input.position(), input.clone());
    probe.array()?;
    if probe.u32()? < Event::KINDS {
        return input.decode_with(context);
    }
    input.skip()?;
    Ok(Event::Unknown(
        input.input()[start..input.position()].to_vec(),
    ))
}

pub fn encode<C, W: Write>(
    event: &Event,
    out: &mut Encoder<W>,
    context: &mut C,
) -> Result<(), EncodeError<W::Error>> {
    match event {
        Event::Unknown(stored) => out
            .writer_mut()
            .write_all(stored)
            .map_err(EncodeError::write),
        known => known.encode(out, context),
    }
}
